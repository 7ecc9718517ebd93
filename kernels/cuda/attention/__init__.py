"""Flash attention in Triton, over the paged KV cache and over an encoder's segments."""

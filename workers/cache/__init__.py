"""The paged KV cache's bookkeeping. No tensors live here."""

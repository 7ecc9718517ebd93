"""The paged KV cache's bookkeeping: block pools, block tables and tiers. No tensors live here."""

"""Embeddings and reranking: packing, its batcher, and the worker that runs them."""

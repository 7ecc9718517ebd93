"""Serves embedders and rerankers: it tokenizes inputs, batches them and runs the encoder."""

"""Serves encoders: it tokenizes inputs, batches them and runs the model."""

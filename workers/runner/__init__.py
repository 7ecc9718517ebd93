"""Turns a step into tensors, runs it, and reads the results back."""

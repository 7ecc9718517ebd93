"""Matmuls: the ways to run them, and our kernels for quantised weights, experts and invariance."""

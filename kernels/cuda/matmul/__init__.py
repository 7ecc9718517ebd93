"""Matmuls in Triton, for quantised weights, for experts and for the batch-invariant mode."""

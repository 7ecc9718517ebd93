"""Runs the GPU tests and the benchmark on a machine with no network. See docs/gpu.md."""

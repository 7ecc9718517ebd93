"""The back end for NVIDIA GPUs: CuPy RawKernels, Triton, and cuBLAS through torch."""

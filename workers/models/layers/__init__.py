"""The modules that decoders are made of. Each loads its weights and launches its kernels."""

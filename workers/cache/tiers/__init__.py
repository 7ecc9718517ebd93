"""KV beyond the device: in host memory, on disk and at peers. No tensors."""

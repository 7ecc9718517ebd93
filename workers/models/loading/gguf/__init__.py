"""Weights from GGUF files, and in their block types."""

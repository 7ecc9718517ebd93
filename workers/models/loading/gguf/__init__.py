"""Loads weights from GGUF files, and decodes their block types."""

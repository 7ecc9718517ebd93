"""An LLM inference server that computes each prefix once."""

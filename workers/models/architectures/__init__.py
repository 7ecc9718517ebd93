"""Model families. Each file composes layers from a config, and `registry.py` lists them."""

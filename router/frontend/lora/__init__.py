"""The LoRA adapters that a server offers, and the table that stores them."""

"""Turns a conversation into tokens, through the model's chat template and tokenizer."""

"""GGUF files, whose metadata holds the config, the tokenizer and the chat template."""

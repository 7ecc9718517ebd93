"""Learned heads, which draft tokens from a target model's hidden states."""

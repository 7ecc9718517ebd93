"""Runs a family that has no native description through transformers' own modules."""

"""The disk tier's stored format, which docs/tiers.md describes."""

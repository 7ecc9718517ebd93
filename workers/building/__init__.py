"""Builds an engine from settings, and works out how much memory it needs."""

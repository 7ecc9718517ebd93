"""The router: it serves the HTTP APIs, turns requests into tokens, and chooses their workers."""

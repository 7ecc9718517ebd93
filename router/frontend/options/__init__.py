"""Turns a caller's generation options into workers' requests, within the server's limits."""

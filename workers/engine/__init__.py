"""Continuous batching: draft, schedule, run, verify, commit."""

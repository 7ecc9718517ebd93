"""Continuous batching: schedule a step, submit it, commit its result."""

"""Checks a back end against the reference, for `prefixserve selftest` and a GPU worker's start."""

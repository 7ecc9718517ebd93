"""Vectorised C++ for every operation, compiled on first use for the machine that runs it."""

"""Chooses the worker for a request. Pure and synchronous: nothing here waits or does I/O."""

"""Sends each request to a worker and brings its answer back, failing over if the worker is lost."""

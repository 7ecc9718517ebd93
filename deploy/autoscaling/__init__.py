"""Chooses how many workers a model has. The server and the simulator use the same scalers."""

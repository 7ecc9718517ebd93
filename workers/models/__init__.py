"""Checkpoints, their weights, and forward passes written on the kernel interface."""

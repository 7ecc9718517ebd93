"""Checkpoints and forward passes, written on the kernel interface."""

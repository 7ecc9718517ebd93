"""Weights, from the files of a checkpoint to the layout of a back end."""

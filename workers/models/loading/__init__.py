"""Loads weights from a checkpoint's files into the layout of a back end."""

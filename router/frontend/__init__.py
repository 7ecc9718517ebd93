"""Turns conversations into workers' requests, and workers' outputs into typed events.

Start at `model.py`, which takes a `conversation.py` and returns a `generation.py`, whose results
are in `events.py`. Nothing here serves HTTP or uses Ray.
"""

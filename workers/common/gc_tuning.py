"""Keeps Python's cycle collector out of the way of tokens, in routers and workers alike."""

import gc

_YOUNG_OBJECTS = 100_000  # more than a step of thousands of sequences has alive at once


def collect_seldom() -> None:
    """Call before heavy imports, which would set off a full pass again and again."""
    gc.set_threshold(_YOUNG_OBJECTS)


def calm_collector() -> None:
    """Call once loading is done. A pass over what torch and transformers hold takes 0.2 s."""
    gc.collect()
    gc.freeze()
    collect_seldom()

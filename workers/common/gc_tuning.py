"""Keeps Python's garbage collector from delaying tokens, in routers and workers alike."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_YOUNG_OBJECTS = 100_000  # more than a step of thousands of sequences has alive at once


def collect_seldom() -> None:
    """Raise the collector's threshold.

    Call this before heavy imports, which would otherwise set off one full collection after another.
    """
    gc.set_threshold(_YOUNG_OBJECTS)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Collect nothing meanwhile. This is for heavy imports in a process that is not ours."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def calm_collector() -> None:
    """Exempt every object that exists now from later collections.

    Call this once loading is done. A collection that visits the objects of torch and transformers
    takes 0.2 s.
    """
    gc.collect()
    gc.freeze()
    collect_seldom()

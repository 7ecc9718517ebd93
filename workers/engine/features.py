"""Media are encoded on the engine's thread, a little at a time, while their request waits."""

from time import perf_counter
from typing import Protocol

_IDLE_TURN_S = 0.01


class Features(Protocol):
    """What stands for a request's media in the decoder's input."""

    def ready(self, cached_tokens: int) -> bool:
        """Whether all are at hand that a cache hit of so many tokens leaves to feed."""

    def work(self) -> bool:
        """Compute a little of what `ready` missed, and say if there is more.

        Raises `InvalidRequest`.
        """


class Turns:
    """Gives encoding as much time as the steps take, so that neither starves the other."""

    def __init__(self) -> None:
        self._credit_s = 0.0

    def take(self, features: Features, step_s: float | None) -> None:
        self._credit_s = _IDLE_TURN_S if step_s is None else min(self._credit_s, 0) + step_s
        more = True
        while more and self._credit_s > 0:
            started = perf_counter()
            more = features.work()
            self._credit_s -= perf_counter() - started

"""Images are encoded on the engine's thread, a little at a time, while their request waits."""

from time import perf_counter

from .runner import ImageFeatures

_IDLE_BUDGET_S = 0.01


class EncoderBudget:
    """Gives encoding as much time as the steps take, so that neither starves the other."""

    def __init__(self) -> None:
        self._credit_s = 0.0

    def spend(self, images: ImageFeatures, step_s: float | None) -> None:
        self._credit_s = _IDLE_BUDGET_S if step_s is None else min(self._credit_s, 0) + step_s
        more = True
        while more and self._credit_s > 0:
            started = perf_counter()
            more = images.encode()
            self._credit_s -= perf_counter() - started

"""Averages over time that forget old values gradually."""

from math import exp


class MovingAverage:
    """An amount per second, in which each second counts for less as it ages."""

    def __init__(self) -> None:
        self.total = 0.0
        self.seconds = 0.0  # how much time the total covers, which is little at first

    @property
    def value(self) -> float:
        return self.total / self.seconds if self.seconds else 0.0

    def add(self, amount: float, elapsed_s: float, memory_s: float) -> None:
        """Add what came in the last `elapsed_s`. What is `memory_s` old counts for 1 / e."""
        kept = exp(-elapsed_s / memory_s)
        self.total = kept * self.total + amount
        self.seconds = kept * self.seconds + elapsed_s


class Trend:
    """A rate and its slope, by double exponential smoothing."""

    def __init__(self) -> None:
        self._once = MovingAverage()
        self._twice = MovingAverage()
        self._memory_s = 1.0

    def add(self, amount: float, elapsed_s: float, memory_s: float) -> None:
        self._memory_s = memory_s
        self._once.add(amount, elapsed_s, memory_s)
        self._twice.add(self._once.value * elapsed_s, elapsed_s, memory_s)

    def after(self, seconds: float) -> float:
        """Return the rate that is expected in so many seconds from now."""
        # While the rate changes steadily, each smoothing lags behind its input by the memory.
        slope = (self._once.value - self._twice.value) / self._memory_s
        return max(0.0, self._once.value + slope * (self._memory_s + seconds))

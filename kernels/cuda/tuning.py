"""Chooses among the ways to run an operation: tile shapes, our own kernels, and libraries.

A launch asks `Tuner.choose` for its way. While a worker starts, the tuner tries each way on seeded
operands, drops those that fail, and times the others. Afterwards it only looks up the winner.

Triton's autotuner does not fit here: it checks no result, it knows no library, and it would tune
in the middle of a request.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Generic, TypeVar

import torch
from torch import Tensor

from ..accuracy import describe_error, relative_error
from ..interface import BackendUnavailable

logger = logging.getLogger(__name__)

Way = TypeVar("Way")

_MARGIN = 0.98  # A later way must take less than this share of the time, which covers the noise.


@dataclass(frozen=True)
class Trial(Generic[Way]):
    """An operation with operands of its own, on which each way is checked and timed."""

    run: Callable[[Way], None]  # writes all of `output`; it is captured in a graph to be timed
    output: Tensor
    expected: Tensor  # computed by none of the ways
    tolerance: float  # the most that `relative_error` may be
    usual_size: float = 0.0  # given where a whole row can be small by cancellation


@dataclass
class Findings:
    """What a tuner has learned, which holds for one card, driver and version of the kernels."""

    # {operation: {shape: {way: seconds}}}, with the ways in the order of preference
    seconds: dict[str, dict[str, dict[str, float]]] = field(default_factory=dict)
    failures: dict[str, dict[str, str]] = field(default_factory=dict)  # {operation: {way: why}}


class Tuner:
    """Remembers the way to take for each operation and range of shapes.

    `measure` returns a launch's seconds, and `wait` returns once the device is idle.
    """

    def __init__(
        self, measure: Callable[[Callable[[], None]], float], wait: Callable[[], None]
    ) -> None:
        self.findings = Findings()
        self._measure = measure
        self._wait = wait
        self._chosen: dict[tuple[str, str], str] = {}
        self._timing_ends: float | None = None  # None while no way may be tried

    @contextmanager
    def trying(self, timing_s: float) -> Iterator[None]:
        """Let `choose` try ways, which no graph capture allows.

        Once `timing_s` has passed, a new shape takes the first way that passes, without timing.
        """
        self._chosen.clear()  # What an earlier round only checked, this one may time.
        self._timing_ends = monotonic() + timing_s
        try:
            yield
        finally:
            self._timing_ends = None

    def choose(
        self, operation: str, shape: str, ways: Mapping[str, Way], trial: Callable[[], Trial[Way]]
    ) -> Way:
        """Return the way to take. `ways` are named, and in the order of preference.

        `operation` includes the format, since a way that fails at one shape is dropped for all.
        `shape` names a range of shapes, for which `trial` builds a typical problem. A shape that
        was never tried takes the first way that has not failed.
        """
        name = self._chosen.get((operation, shape))
        if name is not None and name in ways:
            return ways[name]
        failed = self.findings.failures.get(operation, {})
        usable = {name: way for name, way in ways.items() if name not in failed}
        seconds = self.findings.seconds.get(operation, {}).get(shape, {})
        timed = {name: seconds[name] for name in usable if name in seconds}
        if not timed and usable and self._timing_ends is not None:
            timed = self._try(operation, shape, usable, trial(), monotonic() < self._timing_ends)
        elif not timed and usable:
            return next(iter(usable.values()))
        if not timed:
            reasons = (f"{name}: {why}" for name, why in self.findings.failures[operation].items())
            raise BackendUnavailable(
                f"every way to run {operation} ({shape}) failed its check; {'; '.join(reasons)}"
            )
        self._chosen[operation, shape] = name = fastest(timed)
        return ways[name]

    def _try(
        self, operation: str, shape: str, ways: Mapping[str, Way], trial: Trial[Way], timing: bool
    ) -> dict[str, float]:
        """Return the seconds of the ways that pass. Without `timing`, stop at the first."""
        seconds = {}
        for name, way in ways.items():
            try:
                failure = self._check(trial, way)
                if not failure and not (timing and len(ways) > 1):
                    return {name: 0.0}
                if not failure:
                    seconds[name] = self._measure(partial(trial.run, way))
            except torch.OutOfMemoryError:
                continue  # This says nothing of the way, so it is not held against it.
            except Exception as error:  # Compilers, libraries and drivers raise many types.
                failure = f"it raised {type(error).__name__}: {error}"
            if failure:
                self._drop(operation, shape, name, failure)
        if seconds:
            self.findings.seconds.setdefault(operation, {})[shape] = seconds
        elif any(name not in self.findings.failures.get(operation, {}) for name in ways):
            raise BackendUnavailable(f"the GPU has no memory left to try {operation} ({shape})")
        return seconds

    def _check(self, trial: Trial[Way], way: Way) -> str | None:
        trial.output.fill_(torch.nan)
        trial.run(way)
        error = relative_error(trial.output, trial.expected, trial.usual_size)
        return describe_error(error, trial.tolerance)

    def _drop(self, operation: str, shape: str, name: str, failure: str) -> None:
        """Never use this way again. Raise if its fault has made the device unusable."""
        self.findings.failures.setdefault(operation, {})[name] = failure
        self._chosen = {key: way for key, way in self._chosen.items() if key[0] != operation}
        message = f"the way {name!r} to run {operation} ({shape}) failed its check: {failure}"
        try:
            self._wait()
        except RuntimeError as error:
            raise BackendUnavailable(f"{message}. The next start will not use it") from error
        logger.warning("Using another way, since %s", message)


def fastest(seconds: Mapping[str, float]) -> str:
    """Return the first way that no other clearly beats."""
    least = min(seconds.values())
    return next(name for name, took in seconds.items() if took * _MARGIN <= least)


def row_range(rows: int) -> int:
    """Return the power of two that stands for this many rows, or tokens, in a shape's name."""
    return 1 << (rows - 1).bit_length()

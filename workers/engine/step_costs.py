"""Learns how long a step takes from the steps that have run."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..common.protocol.events import Rates
from .step import Step

# A few rows ride on the memory traffic of one; many are bound by arithmetic. So the cost of one
# more token may rise after each of these counts.
_KNOTS = (0, 2, 4, 8, 16, 64, 256)
# With experts it may fall too: each token reads more of them, until the step reads them all.
_PLATEAUS = (2, 4, 8, 16, 64)
_LONG_PREFILL_TOKENS = 512
_REFIT_STEPS = 16
_REFIT_S = 0.5  # or sooner, so that one long prompt is enough to correct the rates
_PREFILL_TOKENS_PER_DRAW = 4  # from here on, a step is mostly prompts
_MEMORY = 0.97  # what a refit keeps of the older steps' weight
_CALIBRATION_WEIGHT = 4.0
_OUTLIER = 1.5


class StepWork(NamedTuple):
    tokens: int
    draws: int = 0  # rows of logits
    pairs: int = 0  # (token, earlier token) pairs, of prefills and drafts
    context: int = 0  # earlier tokens, counted once for each sequence

    @classmethod
    def of(cls, step: Step) -> "StepWork":
        tokens = draws = len(step.decodes)
        pairs, context = 0, int(np.frombuffer(step.decodes.starts, np.int32).sum(dtype=np.int64))
        for span in step.spans:
            count = len(span.tokens)
            tokens += count
            context += span.start
            pairs += (count - 1) * (span.start + count // 2)
        return cls(tokens, draws + sum([1 + draw.drafts for draw in step.draws]), pairs, context)


def _padded(tokens: int, buckets: Sequence[int]) -> int:
    at = bisect_left(buckets, tokens)
    return buckets[at] if at < len(buckets) else tokens


def _features(
    works: Sequence[StepWork], plateaus: tuple[int, ...], buckets: Sequence[int]
) -> np.ndarray:
    """Padding costs as much arithmetic as tokens do, but all of it chooses the same experts."""
    columns = np.array(works, dtype=np.float64)
    hinges = np.maximum(np.array([[_padded(work.tokens, buckets)] for work in works]) - _KNOTS, 0)
    ramps = np.minimum(columns[:, :1], plateaus)
    return np.hstack([np.ones((len(columns), 1)), hinges, ramps, columns[:, 1:]])


def _solve_non_negative(gram: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """Least squares, dropping the most negative term until none is left."""
    norms = np.sqrt(gram.diagonal()) + 1e-30
    scaled = gram / np.outer(norms, norms) + 1e-7 * np.eye(len(gram))
    terms = list(range(len(gram)))
    while (
        solution := np.linalg.solve(scaled[terms][:, terms], (moments / norms)[terms])
    ).min() < 0:
        del terms[solution.argmin()]
    weights = np.zeros(len(gram))
    weights[terms] = solution
    return weights / norms


class _Fit:
    """A fit by relative error, times a factor that follows the machine's current speed.

    The calibration is never forgotten: traffic alone may not vary enough to tell the terms apart.
    """

    def __init__(
        self, calibration: Iterable[tuple[StepWork, float]], experts: bool, buckets: Sequence[int]
    ) -> None:
        self._plateaus, self._buckets = _PLATEAUS if experts else (), buckets
        works, seconds = zip(*calibration, strict=True)
        rows = _features(works, self._plateaus, buckets) / np.array(seconds)[:, None]
        self._prior = _CALIBRATION_WEIGHT * rows.T @ rows, _CALIBRATION_WEIGHT * rows.sum(0)
        self._gram, self._moments = np.zeros_like(self._prior[0]), np.zeros_like(self._prior[1])
        self._slowdown = 1.0
        self._recent: list[tuple[StepWork, float]] = []
        self._recent_s = 0.0
        self._fit()

    def observe(self, work: StepWork, seconds: float) -> None:
        self._recent.append((work, seconds))
        self._recent_s += seconds
        wanted = _REFIT_STEPS if self._recent_s < _REFIT_S else 3  # a median needs three
        if len(self._recent) < wanted:
            return
        works, durations = zip(*self._recent, strict=True)
        self._recent, self._recent_s = [], 0.0
        features = _features(works, self._plateaus, self._buckets)
        predicted = features @ self._shape
        ratios = np.array(durations) / predicted
        self._slowdown = (self._slowdown * float(np.median(ratios))) ** 0.5
        rows = features / predicted[:, None]
        targets = np.clip(ratios / self._slowdown, 1 / _OUTLIER, _OUTLIER)
        # Long steps are rare, yet take much of the time: by count they would never be heard.
        weighted = rows.T * np.clip(features[:, 1] / 16, 1, 32)
        self._gram = _MEMORY * self._gram + weighted @ rows
        self._moments = _MEMORY * self._moments + weighted @ targets
        self._fit()

    def seconds(self, work: StepWork) -> float:
        fed = sum(
            [slope * (work.tokens - knot) for knot, slope in self._hinges if work.tokens > knot]
        )
        rest = self._draw_s * work.draws + self.rates.pair_s * work.pairs
        rest += self.padding_seconds(work.tokens)
        return self.rates.step_s + fed + rest + self.rates.context_s * work.context

    def draft_seconds(self, tokens: int, context: int) -> float:
        """What one more draft adds to a step of `tokens` tokens, if steps were not padded."""
        fed = sum([slope for knot, slope in self._hinges if tokens >= knot])
        return fed + self._draw_s + self.rates.pair_s * context

    def padding_seconds(self, tokens: int) -> float:
        """What a step of `tokens` tokens spends on the rest of its bucket."""
        if (padded := _padded(tokens, self._buckets)) == tokens:
            return 0.0
        slopes = zip(_KNOTS, self._arithmetic, strict=True)
        return sum([s * (padded - max(tokens, knot)) for knot, s in slopes if padded > knot])

    def _fit(self) -> None:
        self._shape = _solve_non_negative(
            self._prior[0] + self._gram, self._prior[1] + self._moments
        )
        step_s, *slopes, self._draw_s, pair_s, context_s = (self._shape * self._slowdown).tolist()
        slopes, ramps = slopes[: len(_KNOTS)], slopes[len(_KNOTS) :]
        self._arithmetic = tuple(slopes)
        for plateau, slope in zip(self._plateaus, ramps, strict=True):
            slopes[0] += slope
            slopes[_KNOTS.index(plateau)] -= slope
        self._hinges = [(knot, slope) for knot, slope in zip(_KNOTS, slopes, strict=True) if slope]
        token_s = sum(slope * (1 - knot / _LONG_PREFILL_TOKENS) for knot, slope in self._hinges)
        self.rates = Rates(step_s, token_s, pair_s, context_s)


class StepCosts:
    """Prompts have a fit of their own, so that costly decoding does not make them look slow."""

    def __init__(
        self,
        calibration: Iterable[tuple[StepWork, float]],
        experts: bool = False,
        buckets: Iterable[int] = (),
    ) -> None:
        """`buckets` are the counts of tokens that steps are padded to."""
        fitted = list(calibration), experts, sorted(set(buckets))
        self._steps, self._prefills = _Fit(*fitted), _Fit(*fitted)
        self.padding_seconds = self._steps.padding_seconds
        self.seconds, self.draft_seconds = self._steps.seconds, self._steps.draft_seconds

    @property
    def rates(self) -> Rates:
        steps, prefills = self._steps.rates, self._prefills.rates
        return Rates(steps.step_s, prefills.token_s, prefills.pair_s, steps.context_s)

    def observe(self, work: StepWork, seconds: float) -> None:
        self._steps.observe(work, seconds)
        if work.tokens >= _PREFILL_TOKENS_PER_DRAW * work.draws:
            self._prefills.observe(work, seconds)

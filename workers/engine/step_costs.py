"""Learns how long a step takes, by regression on the steps that have run.

The speculator uses the full fit. The scheduler and the routers get its summary, the four `Rates`
from which `workers/common/costs.py` predicts times.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..common.protocol.events import Rates
from .step import Step

# A step of a few tokens is bound by reading the weights, and a step of many by arithmetic. So the
# cost of one more token may rise after each of these token counts.
_KNOTS = (0, 2, 4, 8, 16, 64, 256)
# In a mixture of experts that cost may also fall after these counts: each further token reads more
# experts, until the step reads them all.
_PLATEAUS = (2, 4, 8, 16, 64)
_LONG_PREFILL_TOKENS = 512  # `Rates.token_s` is the mean cost of a token in a step of this many
_REFIT_STEPS = 16  # the fit is renewed after this many steps
_REFIT_S = 0.5  # or after this much time, so that one long prompt corrects the rates
_PREFILL_TOKENS_PER_ROW = 4  # a step with this many tokens per row of logits is mostly prefill
_MEMORY = 0.97  # the fraction of the older steps' weight that a refit keeps
_CALIBRATION_WEIGHT = 4.0  # a start-up measurement counts as this many steps of traffic
_OUTLIER = 1.5  # a step's measured time is clipped to within this factor of its prediction


class StepWork(NamedTuple):
    """The quantities of a step that decide its duration."""

    tokens: int
    logit_rows: int = 0  # rows of logits
    pairs: int = 0  # (token, earlier token) attention pairs of prefills and drafts
    context: int = 0  # earlier tokens, counted once for each sequence

    @classmethod
    def of(cls, step: Step) -> "StepWork":
        """Count the work in a step."""
        decodes = step.decodes
        tokens = logit_rows = decodes.num_tokens
        starts = np.frombuffer(decodes.starts, np.int32)
        # `context` covers the attention of each sequence's first token, and `pairs` the rest.
        context = int(starts.sum(dtype=np.int64))
        pairs = 0
        if decodes.query_lens:  # some rows verify drafts
            counts = np.frombuffer(decodes.query_lens, np.int32).astype(np.int64)
            pairs = int(((counts - 1) * (starts + counts // 2)).sum())
        for chunk in step.chunks:
            count = len(chunk.tokens)
            tokens += count
            context += chunk.start
            pairs += (count - 1) * (chunk.start + count // 2)
        logit_rows += sum([1 + request.drafts for request in step.sampling_requests])
        return cls(tokens, logit_rows, pairs, context)


def _padded(tokens: int, buckets: Sequence[int]) -> int:
    """Return the smallest bucket that holds `tokens`, or `tokens` if none does."""
    index = bisect_left(buckets, tokens)
    return buckets[index] if index < len(buckets) else tokens


def _features(
    works: Sequence[StepWork], plateaus: tuple[int, ...], buckets: Sequence[int]
) -> np.ndarray:
    """Return the regression's inputs, with one row for each step.

    The columns are a constant, the padded tokens beyond each knot, the tokens up to each plateau,
    and the other fields of `StepWork`. Padding counts for the knots because it costs as much
    arithmetic as real tokens. It does not count for the plateaus, because all padding chooses the
    same experts.
    """
    columns = np.array(works, dtype=np.float64)
    hinges = np.maximum(np.array([[_padded(work.tokens, buckets)] for work in works]) - _KNOTS, 0)
    ramps = np.minimum(columns[:, :1], plateaus)
    return np.hstack([np.ones((len(columns), 1)), hinges, ramps, columns[:, 1:]])


def _solve_non_negative(gram: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """Solve a least-squares problem, dropping the most negative term until none is negative."""
    norms = np.sqrt(gram.diagonal()) + 1e-30
    scaled = gram / np.outer(norms, norms) + 1e-7 * np.eye(len(gram))
    terms = list(range(len(gram)))
    while True:
        solution = np.linalg.solve(scaled[terms][:, terms], (moments / norms)[terms])
        if not solution.min() < 0:
            break
        del terms[solution.argmin()]
    weights = np.zeros(len(gram))
    weights[terms] = solution
    return weights / norms


class _Fit:
    """A least-squares fit of steps' durations by relative error.

    Its predictions are multiplied by a slowdown factor that follows the machine's current speed.
    The start-up calibration is never forgotten, because traffic alone may not vary enough to tell
    the terms apart.
    """

    def __init__(
        self, calibration: Iterable[tuple[StepWork, float]], experts: bool, buckets: Sequence[int]
    ) -> None:
        self._plateaus = _PLATEAUS if experts else ()
        self._buckets = buckets
        works, seconds = zip(*calibration, strict=True)
        rows = _features(works, self._plateaus, buckets) / np.array(seconds)[:, None]
        # The normal equations of the calibration, and those of the steps that have run since.
        self._prior_gram = _CALIBRATION_WEIGHT * rows.T @ rows
        self._prior_moments = _CALIBRATION_WEIGHT * rows.sum(0)
        self._gram = np.zeros_like(self._prior_gram)
        self._moments = np.zeros_like(self._prior_moments)
        self._slowdown = 1.0
        self._recent: list[tuple[StepWork, float]] = []
        self._recent_s = 0.0
        self._fit()

    def observe(self, work: StepWork, seconds: float) -> None:
        """Record a step's duration, and refit once enough steps have been recorded."""
        self._recent.append((work, seconds))
        self._recent_s += seconds
        wanted = _REFIT_STEPS if self._recent_s < _REFIT_S else 3  # a median needs three
        if len(self._recent) < wanted:
            return
        works, durations = zip(*self._recent, strict=True)
        self._recent = []
        self._recent_s = 0.0
        features = _features(works, self._plateaus, self._buckets)
        predicted = features @ self._coefficients
        ratios = np.array(durations) / predicted
        self._slowdown = (self._slowdown * float(np.median(ratios))) ** 0.5
        rows = features / predicted[:, None]
        targets = np.clip(ratios / self._slowdown, 1 / _OUTLIER, _OUTLIER)
        # Long steps are rare but take much of the time, so they are weighted by their tokens.
        weighted = rows.T * np.clip(features[:, 1] / 16, 1, 32)
        self._gram = _MEMORY * self._gram + weighted @ rows
        self._moments = _MEMORY * self._moments + weighted @ targets
        self._fit()

    def seconds(self, work: StepWork) -> float:
        """Return the predicted duration of a step."""
        fed = sum(
            [slope * (work.tokens - knot) for knot, slope in self._hinges if work.tokens > knot]
        )
        rest = self._logit_row_s * work.logit_rows + self.rates.pair_s * work.pairs
        rest += self.padding_seconds(work.tokens)
        return self.rates.step_s + fed + rest + self.rates.context_s * work.context

    def draft_seconds(self, tokens: int, context: int) -> float:
        """Return what one more draft token adds to a step of `tokens` tokens, ignoring padding."""
        fed = sum([slope for knot, slope in self._hinges if tokens >= knot])
        return fed + self._logit_row_s + self.rates.pair_s * context

    def padding_seconds(self, tokens: int) -> float:
        """Return the time that a step of `tokens` tokens spends on padding."""
        padded = _padded(tokens, self._buckets)
        if padded == tokens:
            return 0.0
        slopes = zip(_KNOTS, self._padding_slopes, strict=True)
        return sum(
            [slope * (padded - max(tokens, knot)) for knot, slope in slopes if padded > knot]
        )

    def _fit(self) -> None:
        """Solve for the coefficients, and derive from them the terms that predictions use."""
        self._coefficients = _solve_non_negative(
            self._prior_gram + self._gram, self._prior_moments + self._moments
        )
        terms_s = (self._coefficients * self._slowdown).tolist()  # in the order of `_features`
        step_s, *token_terms_s, self._logit_row_s, pair_s, context_s = terms_s
        slopes = token_terms_s[: len(_KNOTS)]
        ramps = token_terms_s[len(_KNOTS) :]
        self._padding_slopes = tuple(slopes)
        for plateau, slope in zip(self._plateaus, ramps, strict=True):
            slopes[0] += slope
            slopes[_KNOTS.index(plateau)] -= slope
        self._hinges = [(knot, slope) for knot, slope in zip(_KNOTS, slopes, strict=True) if slope]
        token_s = sum(slope * (1 - knot / _LONG_PREFILL_TOKENS) for knot, slope in self._hinges)
        self.rates = Rates(step_s, token_s, pair_s, context_s)


class StepCosts:
    """Predicts the duration of one engine's steps.

    Prefill steps have a fit of their own, so that costly decoding does not make prompts look slow.
    """

    def __init__(
        self,
        calibration: Iterable[tuple[StepWork, float]],
        experts: bool = False,
        buckets: Iterable[int] = (),
    ) -> None:
        """Fit the (work, seconds) measurements that were taken at start-up.

        `experts` says whether the model is a mixture of experts. `buckets` are the token counts to
        which steps are padded.
        """
        measurements = list(calibration)
        sorted_buckets = sorted(set(buckets))
        self._steps = _Fit(measurements, experts, sorted_buckets)
        self._prefills = _Fit(measurements, experts, sorted_buckets)
        self.padding_seconds = self._steps.padding_seconds
        self.seconds = self._steps.seconds
        self.draft_seconds = self._steps.draft_seconds

    @property
    def rates(self) -> Rates:
        """The current fit in four terms, as the scheduler and the routers use it."""
        steps = self._steps.rates
        prefills = self._prefills.rates
        return Rates(steps.step_s, prefills.token_s, prefills.pair_s, steps.context_s)

    def observe(self, work: StepWork, seconds: float) -> None:
        """Learn from the measured duration of a step."""
        self._steps.observe(work, seconds)
        if work.tokens >= _PREFILL_TOKENS_PER_ROW * work.logit_rows:
            self._prefills.observe(work, seconds)

"""Gives a worker that looks slow another try.

A worker's rates are the costs of its steps, such as the seconds for each token. It measures them
only on the work that it gets. Without a retry, a worker that once looked slow would get no work,
and so would never correct its rates.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...workers.common.protocol.events import Load
from .policies import Candidate

# An idle worker's rates are stale once each other worker has had about this many full steps.
PATIENCE_STEPS = 8
# A start-up calibration is trusted after this many corrections, each of which halves its error.
CORRECTIONS = 3


@dataclass(slots=True)
class _RateHistory:
    """What decides whether one worker's rates are trusted."""

    busy_at_tokens: float  # the router's total of reserved tokens when the worker last had work
    corrections_due: int
    patience_steps: int = PATIENCE_STEPS
    token_s: float | None = None  # as the worker last reported it


class StaleRates:
    """Prices a worker that has long been passed over at the fastest worker's rates.

    A worker that really is slow is tried half as often each time. With `learning`, a new worker is
    also priced at those rates until traffic has corrected its own. It measured them while other
    workers were starting, so they may be too slow.
    """

    def __init__(self, learning: bool) -> None:
        self._corrections = CORRECTIONS if learning else 0
        self._reserved_tokens = 0.0  # all the work that this router has sent, which is its clock
        self._histories: dict[str, _RateHistory] = {}

    def add_worker(self, worker_id: str) -> None:
        self._histories[worker_id] = _RateHistory(self._reserved_tokens, self._corrections)

    def remove_worker(self, worker_id: str) -> None:
        del self._histories[worker_id]

    def report(self, worker_id: str, load: Load) -> None:
        """Note from a worker's report whether it is busy, and whether its rates have changed."""
        history = self._histories[worker_id]
        if load.running:
            history.busy_at_tokens = self._reserved_tokens
        if history.corrections_due and history.token_s not in (None, load.rates.token_s):
            history.corrections_due -= 1
        history.token_s = load.rates.token_s

    def reserve(self, chosen: Candidate, tokens: float) -> None:
        """Note that a worker was sent about so many tokens of work."""
        history = self._histories[chosen.worker_id]
        was_retried = self._is_stale(chosen)
        history.patience_steps = 2 * history.patience_steps if was_retried else PATIENCE_STEPS
        self._reserved_tokens += tokens
        history.busy_at_tokens = self._reserved_tokens

    def revise(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Return the candidates, with the fastest one's rates in place of any untrusted rates."""
        fastest = min([candidate.load for candidate in candidates], key=_seconds_per_token).rates
        revised = []
        for candidate in candidates:
            if self._histories[candidate.worker_id].corrections_due or self._is_stale(candidate):
                candidate = candidate._replace(load=replace(candidate.load, rates=fastest))
            revised.append(candidate)
        return revised

    def _is_stale(self, candidate: Candidate) -> bool:
        history = self._histories[candidate.worker_id]
        other_workers = len(self._histories) - 1
        missed_tokens = self._reserved_tokens - history.busy_at_tokens
        return missed_tokens > other_workers * history.patience_steps * candidate.load.step_tokens


def _seconds_per_token(load: Load) -> float:
    """Return a worker's time for each token of a full step."""
    return max(1e-9, load.rates.token_s + load.rates.step_s / load.step_tokens)

"""A worker that looks slow gets no work, and so never measures itself again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...workers.common.protocol.events import Load
from .estimates import pace_s
from .policies import Candidate

PATIENCE_STEPS = 8  # full steps of work for each other worker, while one idles
CORRECTIONS = 3  # of a start-up calibration; each takes out about half of its error


@dataclass(slots=True)
class _Standing:
    busy_at_tokens: float
    corrections_due: int
    patience_steps: int = PATIENCE_STEPS
    token_s: float | None = None  # as last reported


class StaleRates:
    """Prices a worker that has long been passed over at the fastest one's rates, to try it again.

    One that really is slow is tried half as often each time. If workers are `learning`, the same
    goes for one that traffic has yet to correct: it calibrated itself while others were starting.
    """

    def __init__(self, learning: bool) -> None:
        self._corrections = CORRECTIONS if learning else 0
        self._reserved_tokens = 0.0
        self._standings: dict[str, _Standing] = {}

    def add_worker(self, worker_id: str) -> None:
        self._standings[worker_id] = _Standing(self._reserved_tokens, self._corrections)

    def remove_worker(self, worker_id: str) -> None:
        del self._standings[worker_id]

    def report(self, worker_id: str, load: Load) -> None:
        standing = self._standings[worker_id]
        if load.running:
            standing.busy_at_tokens = self._reserved_tokens
        if standing.corrections_due and standing.token_s not in (None, load.rates.token_s):
            standing.corrections_due -= 1
        standing.token_s = load.rates.token_s

    def reserve(self, chosen: Candidate, tokens: float) -> None:
        standing, tried = self._standings[chosen.worker_id], self._is_stale(chosen)
        standing.patience_steps = 2 * standing.patience_steps if tried else PATIENCE_STEPS
        self._reserved_tokens += tokens
        standing.busy_at_tokens = self._reserved_tokens

    def revise(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        fastest = min([candidate.load for candidate in candidates], key=pace_s).rates
        return [
            each._replace(load=replace(each.load, rates=fastest))
            if self._standings[each.worker_id].corrections_due or self._is_stale(each)
            else each
            for each in candidates
        ]

    def _is_stale(self, candidate: Candidate) -> bool:
        standing, others = self._standings[candidate.worker_id], len(self._standings) - 1
        missed_tokens = self._reserved_tokens - standing.busy_at_tokens
        return missed_tokens > others * standing.patience_steps * candidate.load.step_tokens

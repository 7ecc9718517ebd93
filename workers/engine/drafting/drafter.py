"""The interface of a drafter, and the estimates of how likely its drafts are to be accepted."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from math import exp
from typing import NamedTuple, Protocol

from ..sequence import Sequence
from ..step import SamplerParams

_PRIOR_WEIGHT = 4.0  # a kind's prior counts as this many judged drafts
_DECAY = 0.998  # of a kind's counts, for each judged draft
# This is the learning rate of a sequence's own factor, which rises when the sequence accepts more
# drafts than expected and falls when it accepts fewer.
_FACTOR_RATE = 0.1
_MAX_FACTOR = 8.0


class DraftKind(NamedTuple):
    """A class of drafts that are about equally likely to be accepted.

    A draft is judged when it is compared with the token that the model sampled.
    """

    label: Hashable
    prior: float  # the chance assumed until some have been judged
    drafter: str = "lookup"  # as the metrics name it


KindCounts = dict[DraftKind, tuple[float, float]]  # (accepted, judged)


class AcceptanceRate:
    """Estimates how often one sequence accepts drafts.

    Each kind's rate is measured over all sequences, and this sequence has a factor on the odds.
    """

    __slots__ = ("_counts", "_factor", "_sampled")

    def __init__(self, counts: KindCounts, sampled: bool) -> None:
        self._counts = counts  # shared among sequences
        self._factor = 1.0
        self._sampled = sampled  # whether the temperature is above 0

    def chance(self, kind: DraftKind) -> float:
        """Return the probability that a draft is accepted, given that those before it are."""
        accepted, judged = self._counts.get(kind, (0.0, 0.0))
        prior = kind.prior**2 if self._sampled else kind.prior  # sampling rejects more
        usual = (accepted + _PRIOR_WEIGHT * prior) / (judged + _PRIOR_WEIGHT)
        return usual * self._factor / (usual * self._factor + 1 - usual)

    def observe(self, kind: DraftKind, hit: bool) -> None:
        """Record whether a draft of that kind matched the model's token."""
        factor = self._factor * exp(_FACTOR_RATE * (hit - self.chance(kind)))
        self._factor = min(max(factor, 1 / _MAX_FACTOR), _MAX_FACTOR)
        accepted, judged = self._counts.get(kind, (0.0, 0.0))
        self._counts[kind] = (_DECAY * accepted + hit, _DECAY * judged + 1)


@dataclass(slots=True)
class Proposal:
    """The drafts for one sequence in one step, which a drafter fills in."""

    sequence: Sequence
    params: SamplerParams
    acceptance: AcceptanceRate
    limit: int  # on the number of drafts
    min_chance: float  # a less likely draft would cost more to verify than it saves
    tokens: list[int] = field(default_factory=list)
    kinds: list[DraftKind] = field(default_factory=list)
    # For each draft, the probability that it and all those before it are accepted.
    chances: list[float] = field(default_factory=list)
    from_prediction: list[bool] = field(default_factory=list)  # from the request's `prediction`

    @property
    def chance(self) -> float:
        """The probability that all drafts so far are accepted."""
        return self.chances[-1] if self.chances else 1.0

    def add(self, token: int, kind: DraftKind, from_prediction: bool = False) -> bool:
        """Append a draft, and return whether another could be of use."""
        if token in self.params.stop_tokens:  # no token follows it, so it would save nothing
            return False
        self.chances.append(self.chance * self.acceptance.chance(kind))
        self.tokens.append(token)
        self.kinds.append(kind)
        self.from_prediction.append(from_prediction)
        return len(self.tokens) < self.limit and self.chance > self.min_chance

    def clear(self) -> None:
        self.tokens = []
        self.kinds = []
        self.chances = []
        self.from_prediction = []


class Drafter(Protocol):
    """Guesses sequences' next tokens. Drafters run in order, and may replace earlier drafts."""

    def propose(self, proposals: list[Proposal], token_s: float) -> None:
        """Fill in the proposals that are worth the time, if an accepted draft saves `token_s`."""

    def forget(self, sequence: Sequence) -> None:
        """Drop the state of a sequence that has finished or was cancelled."""

    def reset(self, tenant: str | None, running: Collection[Sequence]) -> None:
        """Drop what is kept of one tenant's text, or of all. `running` lists its sequences."""

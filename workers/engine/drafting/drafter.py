"""What a drafter is given and what it returns."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from math import exp
from typing import NamedTuple, Protocol

from ..sequence import Sequence
from ..step import SamplerParams

_PRIOR_WEIGHT = 4.0
_MEMORY = 0.998
_FACTOR_RATE = 0.1
_LARGEST_FACTOR = 8.0


class DraftKind(NamedTuple):
    """Drafts that are about equally likely to be accepted."""

    label: Hashable
    prior: float  # the chance assumed until some have been judged


KindCounts = dict[DraftKind, tuple[float, float]]  # (accepted, judged)


class AcceptanceRate:
    """Measured by kind of draft over all sequences, with a factor on the odds for this one."""

    __slots__ = ("_counts", "_factor", "_sampled")

    def __init__(self, counts: KindCounts, sampled: bool) -> None:
        self._counts = counts  # shared among sequences
        self._factor, self._sampled = 1.0, sampled

    def chance(self, kind: DraftKind) -> float:
        """That a draft is accepted, if those before it are."""
        accepted, judged = self._counts.get(kind, (0.0, 0.0))
        prior = kind.prior**2 if self._sampled else kind.prior  # a sample strays more often
        usual = (accepted + _PRIOR_WEIGHT * prior) / (judged + _PRIOR_WEIGHT)
        return usual * self._factor / (usual * self._factor + 1 - usual)

    def observe(self, kind: DraftKind, hit: bool) -> None:
        factor = self._factor * exp(_FACTOR_RATE * (hit - self.chance(kind)))
        self._factor = min(max(factor, 1 / _LARGEST_FACTOR), _LARGEST_FACTOR)
        accepted, judged = self._counts.get(kind, (0.0, 0.0))
        self._counts[kind] = (_MEMORY * accepted + hit, _MEMORY * judged + 1)


@dataclass(slots=True)
class Proposal:
    """Drafts for one sequence, filled in by a drafter."""

    sequence: Sequence
    params: SamplerParams
    acceptance: AcceptanceRate
    limit: int
    min_chance: float  # a draft with a lower chance would cost more to verify than it saves
    tokens: list[int] = field(default_factory=list)
    kinds: list[DraftKind] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # that all drafts up to each are accepted
    from_prediction: list[bool] = field(default_factory=list)

    @property
    def chance(self) -> float:
        return self.chances[-1] if self.chances else 1.0

    def add(self, token: int, kind: DraftKind, from_prediction: bool = False) -> bool:
        """Return whether another draft could be of use."""
        if token in self.params.stop_tokens:  # the draw that would judge it ends the answer anyway
            return False
        self.chances.append(self.chance * self.acceptance.chance(kind))
        self.tokens.append(token)
        self.kinds.append(kind)
        self.from_prediction.append(from_prediction)
        return len(self.tokens) < self.limit and self.chance > self.min_chance

    def clear(self) -> None:
        self.tokens, self.kinds, self.chances, self.from_prediction = [], [], [], []


class Drafter(Protocol):
    def propose(self, proposals: list[Proposal], token_s: float) -> None:
        """Fill in the proposals that are worth the time, an accepted draft saving `token_s`."""

    def forget(self, sequence: Sequence) -> None:
        """The sequence has finished or was cancelled."""

    def reset(self, tenant: str | None, running: Collection[Sequence]) -> None:
        """Drop what is kept of one tenant's text, or of all. `running` are its sequences."""

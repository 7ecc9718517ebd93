"""Operations on a mixture of experts: choosing a token's experts, and running only those."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from .linear import Activation, Matrix, Stack

MAX_EXPERTS = 1024


@dataclass(frozen=True)
class Routing:
    """A token takes its `chosen` best experts. Of equal experts or groups, the lowest id wins.

    Softmax ranks experts by their logits, and sigmoid by their scores plus any bias. With groups,
    only the `kept_groups` whose two best experts add up to most are open to choice.
    """

    experts: int
    chosen: int
    scores: Literal["softmax", "sigmoid"] = "softmax"
    normalise: bool = True  # the chosen scores, to a sum of one
    scale: float = 1.0  # of the weights, after that
    groups: int = 1  # of consecutive experts
    kept_groups: int = 1


@dataclass(frozen=True)
class Routes:
    experts: Tensor  # [tokens, chosen] int32, ascending in each row
    weights: Tensor  # [tokens, chosen] float32


@dataclass(frozen=True)
class ClippedSwiglu:
    """(up + 1) x gate x sigmoid(alpha x gate), with gate at most `limit` and up within ±`limit`."""

    alpha: float
    limit: float


@dataclass(frozen=True)
class ExpertMlps:
    up: Stack  # where it is twice as wide as `down` reads, a gate's outputs come first
    activation: Activation | ClippedSwiglu
    down: Stack

    @property
    def inner_size(self) -> int:
        return self.down.matrices[0].inputs


class ExpertKernels(ABC):
    @abstractmethod
    def stack(self, matrices: Iterable[Matrix], count: int) -> Stack:
        """Take `count` packed matrices of one shape, one at a time, so that none is held twice."""

    @abstractmethod
    def route(
        self,
        logits: Tensor,
        routing: Routing,
        out: Routes,
        bias: Tensor | None = None,
        scales: Tensor | None = None,
    ) -> None:
        """Choose and weigh experts. `logits`, `bias` and `scales` are float32.

        `bias` sways only the choice, and `scales` multiplies each expert's weight. Whatever a row
        holds, NaN included, it gets distinct experts.
        """

    @abstractmethod
    def mix_experts(self, x: Tensor, routes: Routes, mlps: ExpertMlps, out: Tensor) -> None:
        """out[t] = the weighted sum of its experts' outputs, in their order. `out` may be `x`."""

    @abstractmethod
    def expand_experts(
        self,
        x: Tensor,
        routes: Routes,
        up: Stack,
        activation: Activation | ClippedSwiglu,
        inner: Tensor,
    ) -> None:
        """The first half of `mix_experts`. `inner` is contiguous, `[tokens x chosen, size]`."""

    @abstractmethod
    def contract_experts(self, inner: Tensor, routes: Routes, down: Stack, out: Tensor) -> None:
        """The second half. Together they give the bits of `mix_experts`."""

    @abstractmethod
    def add_routed(self, shared: Tensor, gate: Tensor | None, routed: Tensor) -> None:
        """shared = shared * sigmoid(gate) + routed. `gate` is [tokens, 1], or None for no gate."""

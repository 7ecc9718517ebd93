"""The operations of a mixture of experts: choosing a token's experts, and running only those."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from .linear import Activation, Matrix, Stack

# A layer may have this many experts. The CUDA kernels size their shared arrays by it.
MAX_EXPERTS = 1024


@dataclass(frozen=True)
class Routing:
    """The rule by which a token picks its `chosen` best experts. The lowest id wins any tie.

    Softmax routing ranks experts by their logits, and sigmoid routing by their scores. Either adds
    any bias first. With groups, softmax routing ranks a group by its best expert, and sigmoid
    routing by the sum of its two best. Only experts in the `kept_groups` best groups can be chosen.
    """

    experts: int
    chosen: int
    scores: Literal["softmax", "sigmoid"] = "softmax"
    normalise: bool = True  # divide the chosen scores by their sum
    scale: float = 1.0  # multiplies the weights after that
    groups: int = 1  # each group is a run of consecutive experts
    kept_groups: int = 1


@dataclass(frozen=True)
class Routes:
    """The experts that each token chose, and the weight of each expert's output."""

    experts: Tensor  # [tokens, chosen] int32, ascending in each row
    weights: Tensor  # [tokens, chosen] float32


@dataclass(frozen=True)
class ClippedSwiglu:
    """The activation of gpt-oss: (up + 1) * gate * sigmoid(alpha * gate).

    First `gate` is clamped to at most `limit`, and `up` to within ±`limit`.
    """

    alpha: float
    limit: float


@dataclass(frozen=True)
class ExpertMlps:
    """The MLPs of all the experts in one layer. Each `Stack` holds one matrix for each expert."""

    up: Stack  # in a gated MLP it has twice `inner_size` outputs, and the gate's come first
    activation: Activation | ClippedSwiglu
    down: Stack

    @property
    def inner_size(self) -> int:
        return self.down.matrices[0].inputs


class ExpertKernels(ABC):
    """The part of the `Kernels` interface that runs experts."""

    @abstractmethod
    def stack(self, matrices: Iterable[Matrix], count: int) -> Stack:
        """Stack `count` matrices of one shape, each of which `Kernels.pack` returned.

        The matrices are consumed one at a time, so that the weights are never held twice.
        """

    @abstractmethod
    def route(
        self,
        logits: Tensor,
        routing: Routing,
        out: Routes,
        bias: Tensor | None = None,
        scales: Tensor | None = None,
    ) -> None:
        """Choose and weigh each token's experts. `logits`, `bias` and `scales` are float32.

        `bias` and `scales` hold one value for each expert. `bias` affects only the choice, and
        `scales` multiplies the expert's weight. A token gets distinct experts whatever its logits
        hold, NaN included.
        """

    @abstractmethod
    def mix_experts(self, x: Tensor, routes: Routes, mlps: ExpertMlps, out: Tensor) -> None:
        """Write the weighted sum of each token's experts' outputs to `out`, which may be `x`.

        The outputs are added in the order of the experts' ids.
        """

    @abstractmethod
    def expand_experts(
        self,
        x: Tensor,
        routes: Routes,
        up: Stack,
        activation: Activation | ClippedSwiglu,
        inner: Tensor,
    ) -> None:
        """Run the first half of `mix_experts`: the up projection and the activation.

        `inner` receives the result. It is contiguous, `[tokens x chosen, inner size]`, and its row
        `t * chosen + i` belongs to token t and expert `routes.experts[t, i]`.
        """

    @abstractmethod
    def contract_experts(self, inner: Tensor, routes: Routes, down: Stack, out: Tensor) -> None:
        """Run the second half of `mix_experts`: the down projection and the weighted sum.

        Tensor parallel ranks gather `inner` between the halves. Together the halves give the same
        bits as `mix_experts`.
        """

    @abstractmethod
    def add_routed(self, shared: Tensor, gate: Tensor | None, routed: Tensor) -> None:
        """Add the routed experts' output to the output of the shared expert, in place.

        shared = shared * sigmoid(gate) + routed. `gate` is [tokens, 1], or None for no gate.
        """

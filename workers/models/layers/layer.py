"""A decoder layer: branches that each read the residual and add to it."""

from dataclasses import dataclass

from torch import Tensor

from ..layout import CacheSpec
from ..loading.source import WeightSource
from .base import Forward, Module, Sublayer, Workspace
from .linear import Linear
from .norm import RmsNorm


@dataclass
class Branch(Module):
    """One residual branch: `residual += multiplier * output_norm(sublayer(norm(residual)))`."""

    norm: RmsNorm
    sublayer: Sublayer
    output_norm: RmsNorm | None = None
    multiplier: float = 1.0

    def run(self, forward: Forward) -> None:
        x = self.norm.read_residual(forward)
        self.sublayer.run(x, forward)
        if self.output_norm:
            self.output_norm.run(x, forward)
        if self.multiplier == 1:
            forward.residual_pending = True  # the next norm adds x to the residual
        else:
            forward.kernels.add_scaled(x, self.multiplier, forward.residual, forward.residual)


@dataclass
class ParallelSublayers(Sublayer):
    """The sum of two sublayers' normed outputs.

    The first takes the branch's input. The second reads the residual through its own norm.
    """

    first: Sublayer
    first_output_norm: RmsNorm
    second_norm: RmsNorm
    second: Sublayer
    second_output_norm: RmsNorm

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        super().load(source, workspace)
        self._second_output = workspace.scratch("beside", self.second_norm.size)

    def run(self, x: Tensor, forward: Forward) -> None:
        second_output = self._second_output[: x.shape[0]]
        norm = self.second_norm
        self.first.run(x, forward)
        self.first_output_norm.run(x, forward)
        forward.kernels.rms_norm(forward.residual, norm.weight, norm.eps, second_output)
        self.second.run(second_output, forward)
        self.second_output_norm.run(second_output, forward)
        forward.kernels.add_scaled(x, 1, x, second_output)


class Layer(Module):
    """A sequence of branches: usually one with a token mixer, and one with a feed-forward."""

    def __init__(self, *branches: Branch) -> None:
        self.branches = branches

    @property
    def cache(self) -> CacheSpec | None:
        """What the layer stores in the KV cache for each token, if anything."""
        specs = [branch.sublayer.cache for branch in self.branches if branch.sublayer.cache]
        assert len(specs) <= 1, "at most one branch of a layer may use the KV cache"
        return specs[0] if specs else None

    @property
    def leaves_residual_pending(self) -> bool:
        """Whether `run` leaves an output in `hidden`, for the next norm to add to the residual."""
        return self.branches[-1].multiplier == 1

    def adapter_targets(self) -> dict[str, Linear]:
        """Return the linear layers by their names in the checkpoint. Fused ones share a value."""
        linears = [module for module in self.modules() if isinstance(module, Linear)]
        return {name: linear for linear in linears for name in linear.outputs}

    def run(self, forward: Forward) -> None:
        for branch in self.branches:
            branch.run(forward)

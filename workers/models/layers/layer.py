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
    """residual += multiplier * output_norm(sublayer(norm(residual)))"""

    norm: RmsNorm
    sublayer: Sublayer
    output_norm: RmsNorm | None = None
    multiplier: float = 1.0

    def run(self, forward: Forward) -> None:
        x = self.norm.read_residual(forward)
        self.sublayer.run(x, forward)
        if self.output_norm:
            self.output_norm.run(x, forward)
        forward.pending = self.multiplier == 1
        if not forward.pending:
            forward.kernels.add_scaled(x, self.multiplier, forward.residual, forward.residual)


@dataclass
class ParallelSublayers(Sublayer):
    """The sum of two sublayers' normed outputs. The second reads the residual by its own norm."""

    first: Sublayer
    first_output_norm: RmsNorm
    second_norm: RmsNorm
    second: Sublayer
    second_output_norm: RmsNorm

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        super().load(source, workspace)
        self._beside = workspace.scratch("beside", self.second_norm.size)

    def run(self, x: Tensor, forward: Forward) -> None:
        beside = self._beside[: x.shape[0]]
        norm = self.second_norm
        self.first.run(x, forward)
        self.first_output_norm.run(x, forward)
        forward.kernels.rms_norm(forward.residual, norm.weight, norm.eps, beside)
        self.second.run(beside, forward)
        self.second_output_norm.run(beside, forward)
        forward.kernels.add_scaled(x, 1, x, beside)


class Layer(Module):
    """Usually a mixer's branch and then a feed-forward's."""

    def __init__(self, *branches: Branch) -> None:
        self.branches = branches

    @property
    def cache(self) -> CacheSpec | None:
        specs = [spec for branch in self.branches if (spec := branch.sublayer.cache)]
        assert len(specs) <= 1, "a layer has one place in the cache"
        return specs[0] if specs else None

    def adapter_targets(self) -> dict[str, Linear]:
        """By the checkpoint's names. Several may lead to one fused layer."""
        linears = [module for module in self.modules() if isinstance(module, Linear)]
        return {name: linear for linear in linears for name in linear.outputs}

    def run(self, forward: Forward) -> None:
        for branch in self.branches:
            branch.run(forward)

"""A decoder layer: branches that each read the residual and add to it."""

from dataclasses import dataclass

from ..layout import CacheSpec
from .base import Forward, Module, Sublayer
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

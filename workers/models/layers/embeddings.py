"""The two ends of a decoder: tokens to states, and states to logits."""

from dataclasses import dataclass

from torch import Tensor

from ....kernels.interface import Kernels
from ..loading.source import OUTPUT_LAYER, WeightSource
from .base import Module, Shapes, Workspace
from .table import VocabularyShard


@dataclass
class Embeddings(Module):
    name: str
    vocabulary: int
    hidden_size: int
    tied: bool  # the config says that one table serves both ends
    scale: float = 1.0
    logit_cap: float | None = None

    def weight_shapes(self) -> Shapes:
        names = [self.name] if self.tied else [self.name, OUTPUT_LAYER]
        return {f"{name}.weight": (self.vocabulary, self.hidden_size) for name in names}

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        names = self._stored_names(source)
        self._rows = VocabularyShard(self.vocabulary, workspace)
        tables = [source.table(name, self._rows.held, self.hidden_size) for name in names]
        self.input = tables[0]
        self.output = tables[-1]

    def embed(self, tokens: Tensor, out: Tensor) -> None:
        self._rows.look_up(tokens, self.input, self.scale, out)

    def logits(self, states: Tensor, out: Tensor, kernels: Kernels) -> None:
        self._rows.multiply(states, self.output, out)
        if self.logit_cap:
            kernels.soft_cap(out, self.logit_cap)

    def _stored_names(self, source: WeightSource) -> list[str]:
        """As in transformers, tying fills in for either table, but never replaces a stored one."""
        names = [self.name, OUTPUT_LAYER]
        if not self.tied:
            return names
        stored = [name for name in names if source.has_table(name)] or [self.name]
        return stored[:1] if stored == names and source.equal_tables(*names) else stored

"""Linear layers, with their adapters.

Ranks split a matrix only by its outputs. No sum crosses ranks, so each keeps the bits that it has
on one, and no quantisation group is cut.
"""

from itertools import accumulate

import torch
from torch import Tensor

from ....kernels.exchange import Rank
from ....kernels.interface import LoraBank
from ..loading.source import Rows, WeightSource
from .base import Forward, Module, Shapes, Workspace

Section = tuple[int, int]  # of a matrix's outputs: a count of heads, and the size of one


def rank_rows(rank: Rank, *sections: Section) -> Tensor:
    """A rank's share of the heads of each section."""
    starts = accumulate((count * size for count, size in sections), initial=0)
    return torch.cat(
        [
            start + torch.arange(rank.share(count).start * size, rank.share(count).stop * size)
            for start, (count, size) in zip(starts, sections, strict=False)
        ]
    )


class Linear(Module):
    """The linear layers of the module `at` that share an input, fused into one matrix."""

    def __init__(self, at: str, inputs: int, **outputs: int) -> None:
        self.inputs = inputs
        self.outputs = {f"{at}.{name}": count for name, count in outputs.items()}
        self.banks: dict[str, LoraBank] = {}  # by the same names
        self._rows: Rows = None
        self._gathers_inputs = self._gathers_outputs = False

    @property
    def width(self) -> int:
        """Of what `run` writes."""
        whole = self._rows is None or self._gathers_outputs
        return sum(self.outputs.values()) if whole else len(self.held_rows())

    def held_rows(self, name: str | None = None) -> Tensor:
        """Of the fused matrix, or counted within the linear layer `name`."""
        edges = [0, *accumulate(self.outputs.values())]
        rows = torch.arange(edges[-1]) if self._rows is None else self._rows
        if name is None:
            return rows
        rows = rows - edges[list(self.outputs).index(name)]
        return rows[(rows >= 0) & (rows < self.outputs[name])]

    def split(self, rank: Rank, gathers_inputs: bool = False) -> None:
        """It still gives every rank all outputs. Each may give it only a share of the inputs."""
        self._gathers_inputs = gathers_inputs
        if self.width >= rank.size:
            self._rows = rank_rows(rank, (self.width, 1))
            self._gathers_outputs = True

    def keep_heads(self, rank: Rank, *sections: Section) -> None:
        """Split it, so that it gives a rank only that rank's heads."""
        self._rows = rank_rows(rank, *sections)

    def weight_shapes(self) -> Shapes:
        return {f"{name}.weight": (count, self.inputs) for name, count in self.outputs.items()}

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        self.matrix = source.matrix(self.outputs, self.inputs, self._rows)
        edges = [0, *accumulate(len(self.held_rows(name)) for name in self.outputs)]
        self._columns = dict(zip(self.outputs, map(slice, edges, edges[1:]), strict=True))
        if self._gathers_inputs:
            self._gathered = workspace.scratch("gathered", self.inputs)

    def run(self, x: Tensor, out: Tensor, forward: Forward) -> None:
        if self._gathers_inputs:
            x = forward.gather(x, self._gathered[: len(x)])
        own = forward.rank_columns(out) if self._gathers_outputs else out
        forward.kernels.linear(x, self.matrix, own)
        if (slots := forward.batch.adapters) is not None:
            outs = [own[:, self._columns[name]] for name in self.banks]
            forward.kernels.add_loras(x, list(self.banks.values()), slots, outs)
        if self._gathers_outputs:
            forward.gather(own, out)

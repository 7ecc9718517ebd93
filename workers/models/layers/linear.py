"""Linear layers, with their LoRA adapters.

Tensor parallelism splits a matrix by its outputs. So no sum crosses ranks, and each output has the
same bits as on one rank. Where the ranks may split sums, a matrix whose input is already split is
cut by its inputs instead, and one all-reduce takes the place of two gathers.
"""

from contextlib import suppress
from itertools import accumulate

import torch
from torch import Tensor

from ....kernels.exchange import Rank
from ....kernels.interface import LoraBank
from ..loading.input_shards import IndivisibleInputs
from ..loading.source import Rows, WeightSource
from .base import Forward, Module, Shapes, Workspace

Section = tuple[int, int]  # a run of a matrix's outputs: the number of heads, and the size of each


def rank_rows(rank: Rank, *sections: Section) -> Tensor:
    """Return the indices of the matrix rows that `rank` holds: its heads of each section."""
    rows = []
    start = 0
    for count, size in sections:
        heads = rank.shard(count)
        rows.append(start + torch.arange(heads.start * size, heads.stop * size))
        start += count * size
    return torch.cat(rows)


class Linear(Module):
    """One or more linear layers that read the same input, fused into one matrix.

    `Linear("layers.0.mlp", 64, gate_proj=256, up_proj=256)` takes 64 inputs, and reads the
    checkpoint's `layers.0.mlp.gate_proj` and `layers.0.mlp.up_proj`, of 256 outputs each.
    """

    def __init__(self, prefix: str, inputs: int, **outputs: int) -> None:
        self.inputs = inputs
        self.outputs = {f"{prefix}.{name}": count for name, count in outputs.items()}
        self.banks: dict[str, LoraBank] = {}  # the adapters' weights, by the names in `outputs`
        self._rows: Rows = None  # the rows that this rank holds, or None for all
        self._gathers_inputs = self._gathers_outputs = False
        self.held_inputs = range(inputs)
        # Whether `run` adds up the ranks' products. Its caller may clear this, and do so itself.
        self.reduces = False

    @property
    def width(self) -> int:
        """The number of columns that `run` writes."""
        whole = self._rows is None or self._gathers_outputs
        return sum(self.outputs.values()) if whole else len(self.held_rows())

    def held_rows(self, name: str | None = None) -> Tensor:
        """Return the rows that this rank holds: of the fused matrix, or within the layer `name`."""
        edges = [0, *accumulate(self.outputs.values())]
        rows = torch.arange(edges[-1]) if self._rows is None else self._rows
        if name is None:
            return rows
        rows = rows - edges[list(self.outputs).index(name)]
        return rows[(rows >= 0) & (rows < self.outputs[name])]

    def split(self, rank: Rank, gathers_inputs: bool = False) -> None:
        """Split the rows across ranks, and gather the outputs so that every rank has them all.

        With `gathers_inputs`, each rank passes only its slice of the input, which is gathered
        first. `load` may then find that the matrix can be cut by its inputs instead.
        """
        self._gathers_inputs = gathers_inputs
        if self.width >= rank.size:
            self._rows = rank_rows(rank, (self.width, 1))
            self._gathers_outputs = True

    def keep_heads(self, rank: Rank, *sections: Section) -> None:
        """Split the rows by heads, so that each rank gets only its own heads' outputs."""
        self._rows = rank_rows(rank, *sections)

    def weight_shapes(self) -> Shapes:
        return {f"{name}.weight": (count, self.inputs) for name, count in self.outputs.items()}

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        if self._gathers_inputs and workspace.exchange and workspace.exchange.rank.splits_sums:
            with suppress(IndivisibleInputs):
                self._load_by_inputs(source, workspace.exchange.rank)
        if not self.reduces:
            self.matrix = source.matrix(self.outputs, self.inputs, self._rows)
        edges = [0, *accumulate(len(self.held_rows(name)) for name in self.outputs)]
        self._columns = dict(zip(self.outputs, map(slice, edges, edges[1:]), strict=True))
        if self._gathers_inputs:
            self._gathered = workspace.scratch("gathered", self.inputs)

    def only_multiplies(self, forward: Forward) -> bool:
        """Return whether `run` would do no more than multiply by `matrix`."""
        exchanges = self._gathers_inputs or self._gathers_outputs or self.reduces
        return not exchanges and (forward.batch.adapters is None or not self.banks)

    def run(self, x: Tensor, out: Tensor, forward: Forward) -> None:
        """Multiply `x`, `[tokens, inputs]`, into `out`, `[tokens, width]`, and add any adapters."""
        if self._gathers_inputs:
            x = forward.gather(x, self._gathered[: len(x)])
        shard = forward.rank_columns(out) if self._gathers_outputs else out
        forward.kernels.linear(x, self.matrix, shard)
        if (slots := forward.batch.adapters) is not None:
            outs = [shard[:, self._columns[name]] for name in self.banks]
            forward.kernels.add_loras(x, list(self.banks.values()), slots, outs)
        if self._gathers_outputs:
            forward.gather(shard, out)
        elif self.reduces:
            assert forward.exchange
            forward.exchange.merge(out)

    def _load_by_inputs(self, source: WeightSource, rank: Rank) -> None:
        self.matrix = source.by_inputs(rank).matrix(self.outputs, self.inputs)
        self.held_inputs = rank.shard(self.inputs)
        self.reduces = True
        self._rows = None
        self._gathers_inputs = self._gathers_outputs = False

"""Runs a decoder's attention on packed segments, which keep no KV between passes.

Plain attention takes the encoders' kernel. That kernel has no soft cap, sinks or latent heads, so
those variants run unchanged, on a scratch cache.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ....kernels.interface import EVERYWHERE, AttentionWindow, Kernels, PagedKV, Rotation
from ..layers.base import Forward, ForwardBatch, Workspace
from ..layers.mixers.attention import Attention
from ..layers.rotary import LongRotary
from ..layout import CacheSpec
from ..loading.source import WeightSource
from .base import Segments

_BLOCK_SIZE = 16


@dataclass(frozen=True, kw_only=True)
class PackedBatch(ForwardBatch):
    """A batch of whole segments, with no block tables."""

    starts: Tensor  # [segments + 1]
    lengths: Tensor  # [tokens] the length of each token's segment


@dataclass(kw_only=True)
class _SegmentAttention(Attention):
    """Attention within each segment of a batch, which reads and writes no cache.

    Under LongRoPE each segment takes the table for its own length, as it does in transformers.
    """

    segment_window: AttentionWindow

    @property
    def cache(self) -> None:
        return None

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        super().load(source, workspace)
        if isinstance(rotary := self.rotary, LongRotary):
            tables = partial(_short_and_long_tables, rotary, workspace.context_tokens)
            self._rotation = Rotation(workspace.shared((rotary, "both"), tables), rotary.neighbours)

    def _attend(self, qkv: Tensor, attended: Tensor, forward: Forward) -> None:
        kernels = forward.kernels
        batch = forward.batch
        heads = self.heads
        assert isinstance(batch, PackedBatch)
        table_rows = batch.positions
        if isinstance(self.rotary, LongRotary):
            short = self.rotary.short_context
            table_rows = torch.where(batch.lengths > short, table_rows + short, table_rows)
        kernels.rotate_and_store(qkv, heads, table_rows, self._rotation, None, None, self._norms)
        kernels.segment_attention(
            qkv, heads, self.scale, batch.starts, attended, self.segment_window
        )


def over_segments(attention: Attention, bidirectional: bool) -> Attention:
    """Return the layer in a form that needs no cache, if there is one, and otherwise unchanged."""
    if type(attention) is not Attention or attention.sinks or attention.soft_cap:
        assert not bidirectional, "cached attention is causal"
        return attention
    window = _window(attention.window, bidirectional)
    return _SegmentAttention.like(attention, segment_window=window)


class ScratchCache:
    """Room for one layer's KV, which each layer of a pass overwrites in turn."""

    def __init__(self, kernels: Kernels, specs: Mapping[int, CacheSpec]) -> None:
        self._kernels = kernels
        self._specs = specs
        self._pool: Tensor | None = None  # [blocks, values]; it grows with the largest pass
        self._pages: dict[int | None, PagedKV] = {}  # by window

    def prepare(self, segments: Segments) -> None:
        """Give each segment of the next pass its own blocks."""
        if not self._specs:
            return
        lengths = segments.starts.diff()
        counts = (lengths + _BLOCK_SIZE - 1) // _BLOCK_SIZE
        blocks = int(counts.sum())
        if self._pool is None or len(self._pool) < blocks:
            self._pool = None  # frees the old pool first
            values = max(spec.token_values for spec in self._specs.values())
            self._pool = self._kernels.allocate_cache(1, blocks, _BLOCK_SIZE, values)[0]
        first_blocks = counts.cumsum(0) - counts
        slots = first_blocks.repeat_interleave(lengths) * _BLOCK_SIZE + segments.positions
        placed = partial(Tensor.to, device=self._kernels.device, dtype=torch.int32)
        pages = PagedKV(
            starts=placed(segments.starts),
            lengths=placed(lengths),
            table_starts=placed(first_blocks),
            tables=placed(torch.arange(blocks)),
            slots=placed(slots),
            block_size=_BLOCK_SIZE,
            window=None,
            host_sizes=[(length, length) for length in lengths.tolist()],
        )
        windows = {spec.window for spec in self._specs.values()}
        self._pages = {window: replace(pages, window=window).for_one_pass() for window in windows}

    def kv(self, layer: int) -> tuple[Tensor, PagedKV]:
        """Return a layer's cache and this pass's block tables, as `Forward.kv` does."""
        assert self._pool is not None
        spec = self._specs[layer]
        return self._pool[:, : _BLOCK_SIZE * spec.token_values], self._pages[spec.window]


def _short_and_long_tables(rotary: LongRotary, positions: int) -> Tensor:
    """Return the table for short segments, followed by the one for longer segments."""
    return torch.cat([rotary.table(rotary.short_context), rotary.table(positions)])


def _window(window: int | None, bidirectional: bool) -> AttentionWindow:
    """Return how far a query sees before and after itself, given the layer's sliding window."""
    if bidirectional:  # transformers has already halved the file's window
        return EVERYWHERE if window is None else AttentionWindow(window, window)
    return AttentionWindow(after=0) if window is None else AttentionWindow(window - 1, 0)

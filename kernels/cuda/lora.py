"""Adds each token's own adapter, without sorting tokens and without the host knowing who uses what.

A program handles a tile of tokens for one slot, and leaves at once if none of them uses that slot.
Slots write disjoint rows, so nothing is atomic.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl
from torch import Tensor

from ..interface import LoraBank
from .gpu import Gpu

_TOKENS = tl.constexpr(32)
_RANKS = tl.constexpr(16)
_COLUMNS = tl.constexpr(128)
_MAX_SPLITS = 8


def add_lora(gpu: Gpu, x: Tensor, bank: LoraBank, slots: Tensor, out: Tensor) -> None:
    (tokens, inputs), (adapters, max_rank, outputs) = x.shape, bank.up.shape
    if not tokens:
        return
    token_tiles, rank_tiles = -(-tokens // _TOKENS.value), -(-max_rank // _RANKS.value)
    splits = max(1, min(_MAX_SPLITS, gpu.processors // token_tiles))  # of the inputs
    hidden = gpu.empty(tokens, splits, rank_tiles * _RANKS.value)
    shared = (hidden, hidden.stride(1), slots, bank.ranks, tokens, splits)
    gpu.launch_triton(
        project_down,
        (token_tiles, rank_tiles * splits, adapters),
        *(x, x.stride(0), bank.down, *bank.down.stride()[:2], inputs, *shared),
    )
    gpu.launch_triton(
        project_up,
        (token_tiles, -(-outputs // _COLUMNS.value), adapters),
        *(out, out.stride(0), bank.up, *bank.up.stride()[:2], outputs, *shared),
    )


@triton.jit
def _users(slots, ranks, tokens):
    """This tile's rows, which of them use this program's slot, and its rank: 0 if none does."""
    rows = tl.program_id(0) * _TOKENS + tl.arange(0, _TOKENS)
    uses = tl.load(slots + rows, rows < tokens, -1) == tl.program_id(2)
    rank = tl.load(ranks + tl.program_id(2)) * tl.max(uses.to(tl.int32), 0)
    return rows.to(tl.int64)[:, None], uses[:, None], rank


@triton.jit(do_not_specialize=["slots", "ranks", "tokens", "splits"])
def project_down(
    x, x_stride, down, slot_stride, rank_stride, inputs, hidden, width, slots, ranks, tokens, splits
):
    rows, uses, rank = _users(slots, ranks, tokens)
    first, split = tl.program_id(1) // splits * _RANKS, tl.program_id(1) % splits
    if first >= rank:
        return
    chosen = (first + tl.arange(0, _RANKS))[None, :]
    down += tl.program_id(2).to(tl.int64) * slot_stride + chosen * rank_stride
    sums = tl.zeros([_TOKENS, _RANKS], tl.float32)
    for step in range(split, tl.cdiv(inputs, _COLUMNS), splits):
        columns = step * _COLUMNS + tl.arange(0, _COLUMNS)
        inside = columns < inputs
        values = tl.load(x + rows * x_stride + columns[None, :], uses & inside[None, :], 0.0)
        weights = tl.load(down + columns[:, None], inside[:, None] & (chosen < rank), 0.0)
        sums = tl.dot(values, weights, sums, input_precision="ieee")
    tl.store(hidden + (rows * splits + split) * width + chosen, sums, uses)


@triton.jit(do_not_specialize=["slots", "ranks", "tokens", "splits"])
def project_up(
    out,
    out_stride,
    up,
    slot_stride,
    rank_stride,
    outputs,
    hidden,
    width,
    slots,
    ranks,
    tokens,
    splits,
):
    rows, uses, rank = _users(slots, ranks, tokens)
    if rank == 0:
        return
    columns = (tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS))[None, :]
    inside = columns < outputs
    up += tl.program_id(2).to(tl.int64) * slot_stride + columns
    out += rows * out_stride + columns
    sums = tl.load(out, uses & inside, 0.0).to(tl.float32)
    for first in range(0, rank, _RANKS):
        chosen = first + tl.arange(0, _RANKS)
        values = tl.zeros([_TOKENS, _RANKS], tl.float32)
        for split in range(splits):
            values += tl.load(hidden + (rows * splits + split) * width + chosen[None, :], uses, 0.0)
        weights = tl.load(
            up + chosen[:, None] * rank_stride, (chosen < rank)[:, None] & inside, 0.0
        )
        sums = tl.dot(values.to(weights.dtype), weights, sums, input_precision="ieee")
    tl.store(out, sums.to(out.dtype.element_ty), uses & inside)

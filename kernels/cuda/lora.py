"""Adds each token's LoRA adapter, without sorting tokens or telling the host which are in use.

A program handles a tile of tokens for one adapter slot, and exits at once if none of them uses that
slot. Slots write disjoint rows, so nothing is atomic.

Two launches serve up to three projections of one input, such as Q, K and V. Those projections are
called *parts*, and an argument that differs between them has three values.
"""

# mypy: disable-error-code="no-untyped-def"

from collections.abc import Sequence
from itertools import accumulate

import triton
import triton.language as tl
from torch import Tensor

from ..interface import LoraBank
from .gpu import Gpu

_TOKENS = tl.constexpr(32)
_RANKS = tl.constexpr(16)
_COLUMNS = tl.constexpr(128)
_PARTS = 3
_MAX_SPLITS = 8


def add_loras(
    gpu: Gpu,
    x: Tensor,
    banks: Sequence[LoraBank],
    slots: Tensor,
    outs: Sequence[Tensor],
    invariant: bool,
) -> None:
    """Implement `Kernels.add_loras`, three projections at a time."""
    if not len(x):
        return
    for at in range(0, len(banks), _PARTS):
        _add_parts(gpu, x, banks[at : at + _PARTS], slots, outs[at : at + _PARTS], invariant)


def _add_parts(
    gpu: Gpu,
    x: Tensor,
    banks: Sequence[LoraBank],
    slots: Tensor,
    outs: Sequence[Tensor],
    invariant: bool,
) -> None:
    tokens, inputs = x.shape
    adapters, max_rank, _ = banks[0].down.shape
    parts = len(banks)
    token_tiles = -(-tokens // _TOKENS.value)
    rank_tiles = -(-max_rank // _RANKS.value)
    wanted = _MAX_SPLITS if invariant else gpu.processors // (token_tiles * parts)
    splits = max(1, min(_MAX_SPLITS, wanted, inputs // _COLUMNS.value))  # of the inputs
    hidden = gpu.empty(tokens, splits, parts * rank_tiles * _RANKS.value)
    # The tuples are padded with parts that no program takes, so that Triton compiles only once.
    spare = _PARTS - parts
    banks = list(banks) + [banks[0]] * spare
    outs = list(outs) + [outs[0]] * spare
    bands = [0, *accumulate(-(-out.shape[1] // _COLUMNS.value) for out in outs)]
    ranks = [bank.ranks for bank in banks]
    shared = (hidden, hidden.stride(1), slots, *ranks, tokens, splits, rank_tiles, max_rank)
    gpu.launch_triton(
        project_down,
        (token_tiles, parts * rank_tiles * splits, adapters),
        *(*shared, x, x.stride(0), tuple(bank.down for bank in banks), inputs),
    )
    gpu.launch_triton(
        project_up,
        (token_tiles, bands[parts], adapters),
        *(*shared, *bands[1:_PARTS], tuple(bank.up for bank in banks), tuple(outs)),
        *(tuple(out.stride(0) for out in outs), tuple(out.shape[1] for out in outs)),
    )


@triton.jit
def _of(part, values):
    """Select the value of `part` from a tuple of three."""
    return tl.where(part == 0, values[0], tl.where(part == 1, values[1], values[2]))


@triton.jit
def _users(slots, ranks, tokens):
    """Return this tile's rows, which of them use this program's slot, and its rank or else 0."""
    rows = tl.program_id(0) * _TOKENS + tl.arange(0, _TOKENS)
    uses = tl.load(slots + rows, rows < tokens, -1) == tl.program_id(2)
    rank = tl.load(ranks + tl.program_id(2)) * tl.max(uses.to(tl.int32), 0)
    return rows.to(tl.int64)[:, None], uses[:, None], rank


_UNSPECIALISED = ["slots", "ranks_0", "ranks_1", "ranks_2", "tokens", "splits", "rank_tiles"]


@triton.jit(do_not_specialize=_UNSPECIALISED)
def project_down(
    hidden,  # [tokens, splits, parts x rank_tiles x _RANKS]
    width,
    slots,
    ranks_0,
    ranks_1,
    ranks_2,
    tokens,
    splits,
    rank_tiles,
    max_rank,
    x,
    x_stride,
    downs,
    inputs,
):
    """Write x @ down.T to `hidden`, as one partial sum for each split of the inputs."""
    tile, split = tl.program_id(1) // splits, tl.program_id(1) % splits
    part, first = tile // rank_tiles, tile % rank_tiles * _RANKS
    rows, uses, rank = _users(slots, _of(part, (ranks_0, ranks_1, ranks_2)), tokens)
    if first >= rank:
        return
    chosen = (first + tl.arange(0, _RANKS))[None, :]
    down = _of(part, downs) + (tl.program_id(2).to(tl.int64) * max_rank + chosen) * inputs
    sums = tl.zeros([_TOKENS, _RANKS], tl.float32)
    for step in range(split, tl.cdiv(inputs, _COLUMNS), splits):
        columns = step * _COLUMNS + tl.arange(0, _COLUMNS)
        inside = columns < inputs
        values = tl.load(x + rows * x_stride + columns[None, :], uses & inside[None, :], 0.0)
        weights = tl.load(down + columns[:, None], inside[:, None] & (chosen < rank), 0.0)
        sums = tl.dot(values, weights, sums, input_precision="ieee")
    hidden += part * rank_tiles * _RANKS
    tl.store(hidden + (rows * splits + split) * width + chosen, sums, uses)


@triton.jit(do_not_specialize=[*_UNSPECIALISED, "band_1", "band_2"])
def project_up(
    hidden,
    width,
    slots,
    ranks_0,
    ranks_1,
    ranks_2,
    tokens,
    splits,
    rank_tiles,
    max_rank,
    band_1,  # the band of columns at which the second part begins
    band_2,
    ups,
    outs,
    out_strides,
    output_counts,
):
    """Add up the splits in `hidden`, multiply by `up`, and add the result to the outputs."""
    band = tl.program_id(1)
    part = (band >= band_1).to(tl.int32) + (band >= band_2).to(tl.int32)
    rows, uses, rank = _users(slots, _of(part, (ranks_0, ranks_1, ranks_2)), tokens)
    if rank == 0:
        return
    band -= _of(part, (0, band_1, band_2))
    outputs = _of(part, output_counts)
    columns = (band * _COLUMNS + tl.arange(0, _COLUMNS))[None, :]
    inside = columns < outputs
    up = _of(part, ups) + tl.program_id(2).to(tl.int64) * max_rank * outputs + columns
    out = _of(part, outs) + rows * _of(part, out_strides) + columns
    hidden += part * rank_tiles * _RANKS
    sums = tl.load(out, uses & inside, 0.0).to(tl.float32)
    for first in range(0, rank, _RANKS):
        chosen = first + tl.arange(0, _RANKS)
        values = tl.zeros([_TOKENS, _RANKS], tl.float32)
        for split in range(splits):
            values += tl.load(hidden + (rows * splits + split) * width + chosen[None, :], uses, 0.0)
        weights = tl.load(up + chosen[:, None] * outputs, (chosen < rank)[:, None] & inside, 0.0)
        sums = tl.dot(values.to(weights.dtype), weights, sums, input_precision="ieee")
    tl.store(out, sums.to(out.dtype.element_ty), uses & inside)

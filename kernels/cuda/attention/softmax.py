"""The online softmax that all attention kernels share, and their loads and stores of heads.

The softmax keeps three values for each row: `peak` is the highest score so far, `mass` the sum of
exp2(score - peak), and `mixed` the sum of the values under those weights.
"""

# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...interface import Heads

LOG2_E = tl.constexpr(1.4426950408889634)
LOW = tl.constexpr(-1e30)  # below any score, yet finite, so that -inf minus -inf never occurs


def padded(size: int) -> int:
    """Round a head size up to a power of two, and to at least the 16 that `tl.dot` needs."""
    return max(16, 1 << (size - 1).bit_length())


def cache_scales(cache: Tensor, heads: Heads, block_size: int) -> Tensor | None:
    """Return the scales that follow the heads in each block of an int8 cache."""
    if cache.dtype != torch.int8:
        return None
    return cache[:, heads.kv * heads.cached * block_size :].view(torch.float32)


@triton.jit
def head_mask(real, SIZE: tl.constexpr, PADDED: tl.constexpr):
    mask = real[:, None]
    if SIZE != PADDED:
        mask = mask & (tl.arange(0, PADDED) < SIZE)[None, :]
    return mask


@triton.jit
def load_heads(base, offsets, real, SIZE: tl.constexpr, PADDED: tl.constexpr):
    pointers = base + offsets[:, None] + tl.arange(0, PADDED)[None, :]
    return tl.load(pointers, head_mask(real, SIZE, PADDED), 0.0)


@triton.jit
def store_heads(base, offsets, real, heads, SIZE: tl.constexpr, PADDED: tl.constexpr):
    pointers = base + offsets[:, None] + tl.arange(0, PADDED)[None, :]
    tl.store(pointers, heads.to(base.dtype.element_ty), head_mask(real, SIZE, PADDED))


@triton.jit
def scores_of(q, k, scales):
    # "ieee" affects only float32.
    scores = tl.dot(q, tl.trans(k.to(q.dtype)), input_precision="ieee")
    if scales is not None:
        scores *= scales[None, :]
    return scores


@triton.jit
def hide(scores, at_edge, positions, seen, window):
    """Hide the keys outside each row's window, an unsigned count. Only a tile `at_edge` has any."""
    masked = scores
    if at_edge:
        # As unsigned, a negative distance is huge: one comparison covers both ends of the window.
        visible = (positions[:, None] - seen[None, :]).to(tl.uint32) < window
        masked = tl.where(visible, scores, float("-inf"))
    # LLVM removes this choice. Without it Triton does not see that the two matmuls are chained, and
    # before sm_90 it then passes the scores through shared memory.
    return tl.where(at_edge, masked, scores)


@triton.jit
def absorb(scores, v, v_scales, scale, peak, mass, mixed):
    """Add one tile of keys to the softmax. A hidden key scores -inf, and `scale` is positive."""
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    mass = mass * decay + tl.sum(weights, 1)
    if v_scales is not None:
        weights *= v_scales[None, :]
    mixed = tl.dot(weights.to(v.dtype), v, mixed * decay[:, None], input_precision="ieee")
    return new_peak, mass, mixed


@triton.jit
def empty_softmax(ROWS: tl.constexpr, PADDED: tl.constexpr):
    """Return the peak, mass and weighted sum of a softmax that has seen no key."""
    peak, mass = tl.full([ROWS], LOW, tl.float32), tl.zeros([ROWS], tl.float32)
    return peak, mass, tl.zeros([ROWS, PADDED], tl.float32)


@triton.jit
def join(peak, mass, mixed, split_peak, split_mass, split_mixed):
    """Merge a split's softmax into that of the earlier splits. An empty split changes no bit.

    Each product is written as an fma or feeds one, which leaves the compiler nothing to fuse.
    """
    new_peak = tl.maximum(peak, split_peak)
    decay, split_decay = tl.exp2(peak - new_peak), tl.exp2(split_peak - new_peak)
    mass = tl.fma(mass, decay, split_mass * split_decay)
    decays = tl.broadcast_to(decay[:, None], mixed.shape)
    return new_peak, mass, tl.fma(mixed, decays, split_mixed * split_decay[:, None])


@triton.jit
def join_all(peak, mass, mixed, splits, COUNT: tl.constexpr):
    """Merge a tuple of splits. Unlike a chain of `join`s, no split waits for the one before."""
    new_peak = peak
    for index in tl.static_range(COUNT):
        new_peak = tl.maximum(new_peak, splits[index][0])
    decay = tl.exp2(peak - new_peak)
    mass, mixed = mass * decay, mixed * decay[:, None]
    for index in tl.static_range(COUNT):
        split_peak, split_mass, split_mixed = splits[index]
        decay = tl.exp2(split_peak - new_peak)
        mass += split_mass * decay
        mixed += split_mixed * decay[:, None]
    return new_peak, mass, mixed


@triton.jit
def store_partial(parts, statistics, indices, real, peak, mass, mixed, SIZE: tl.constexpr):
    """Store an unfinished softmax in rows of `parts` and of `statistics`."""
    tl.store(statistics + 2 * indices, peak, real)
    tl.store(statistics + 2 * indices + 1, mass, real)
    store_heads(parts, indices * SIZE, real, mixed, SIZE, mixed.shape[1])


@triton.jit
def load_partial(parts, statistics, indices, real, SIZE: tl.constexpr, PADDED: tl.constexpr):
    """Load what `store_partial` stored. A row that is not real is an empty softmax.

    The loads skip this SM's own cache, since another SM may have just written the rows.
    """
    peak = tl.load(statistics + 2 * indices, real, LOW, cache_modifier=".cg")
    mass = tl.load(statistics + 2 * indices + 1, real, 0.0, cache_modifier=".cg")
    pointers = parts + (indices * SIZE)[:, None] + tl.arange(0, PADDED)[None, :]
    return peak, mass, tl.load(pointers, head_mask(real, SIZE, PADDED), 0.0, cache_modifier=".cg")


@triton.jit
def store_result(out, offsets, real, mass, mixed, SIZE: tl.constexpr, PADDED: tl.constexpr):
    mixed = mixed * (1 / tl.where(mass > 0, mass, 1.0))[:, None]
    store_heads(out, offsets, real, mixed, SIZE, PADDED)

"""Attention for long query chunks by FlashAttention or FlashInfer.

A sequence's keys and values are first gathered into consecutive rows. That costs little beside a
long chunk's attention, works for any block size and for an int8 cache, and needs no library's
planner. It needs the lengths on the host, so a CUDA graph cannot take this path.

The calls follow FlashAttention 2.8 and 3.0, and FlashInfer 0.6. Each aligns its causal mask with
the last key.
"""

# mypy: disable-error-code="no-untyped-def"

from collections.abc import Callable
from functools import partial
from importlib import import_module

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..gpu import Gpu
from ..libraries import installed_libraries
from .problem import Problem
from .softmax import cache_scales, load_heads, padded, store_heads

# Takes queries, keys and values as `[tokens, heads, size]`, the scale, and a soft cap or 0.
Library = Callable[[Tensor, Tensor, Tensor, float, float], Tensor]

_SCRATCH_BYTES = 256 << 20  # for one sequence's keys and values
_GATHERED_KEYS = 32  # by one program


def _flash_attention(
    module: str, queries: Tensor, keys: Tensor, values: Tensor, scale: float, soft_cap: float
) -> Tensor:
    batch = import_module(module).flash_attn_func(
        queries[None], keys[None], values[None], softmax_scale=scale, causal=True, softcap=soft_cap
    )
    return batch[0]


def _flashinfer(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, soft_cap: float
) -> Tensor:
    return import_module("flashinfer").single_prefill_with_kv_cache(
        queries, keys, values, causal=True, sm_scale=scale, logits_soft_cap=soft_cap
    )


_LIBRARIES: dict[str, Library] = {
    "FlashAttention 3": partial(_flash_attention, "flash_attn_interface"),
    "FlashAttention 2": partial(_flash_attention, "flash_attn"),
    "FlashInfer": _flashinfer,
}


def libraries_for(problem: Problem) -> dict[str, Library]:
    """Return the installed libraries, if this layer's attention is plain enough for them."""
    pages = problem.pages
    is_causal = not pages.window and not pages.first and pages.lookahead is None
    is_plain = not problem.heads.latent and problem.sinks is None
    if not is_causal or not is_plain or problem.queries.dtype == torch.float32:
        return {}
    return {name: call for name, call in _LIBRARIES.items() if name in installed_libraries()}


def most_keys(problem: Problem) -> int:
    """Return the longest context that the scratch holds."""
    return _SCRATCH_BYTES // (problem.heads.kv * problem.heads.cached * problem.queries.itemsize)


def attend_by_library(gpu: Gpu, problem: Problem, library: Library, fewest_tokens: int) -> None:
    """Attend the query chunks that have at least `fewest_tokens`."""
    heads, cache, pages = problem.heads, problem.cache, problem.pages
    assert pages.host_sizes is not None
    # The scratch does not depend on the lengths, so a worker's measured peak covers every step.
    keys, values = gpu.empty(2, most_keys(problem), heads.kv, heads.size, dtype=problem.out.dtype)
    scales, width = cache_scales(cache, heads, pages.block_size), heads.queries * heads.size
    end = 0
    for seq, (count, length) in enumerate(pages.host_sizes):
        start, end = end, end + count
        if count < fewest_tokens:
            continue
        gpu.launch_triton(
            gather_heads,
            (-(-length // _GATHERED_KEYS), heads.kv),
            *(cache, cache.stride(0), scales, pages.tables, pages.table_starts),
            *(seq, length, keys, values),
            KV_HEADS=heads.kv,
            SIZE=heads.size,
            PADDED=padded(heads.size),
            BLOCK=pages.block_size,
            KEYS=_GATHERED_KEYS,
        )
        queries = problem.queries[start:end, :width].unflatten(1, (heads.queries, heads.size))
        soft_cap = problem.soft_cap or 0.0
        result = library(queries, keys[:length], values[:length], problem.scale, soft_cap)
        problem.out[start:end, :width].copy_(result.flatten(1))


@triton.jit(do_not_specialize=["tables", "table_starts", "seq", "length"])
def gather_heads(
    cache,
    cache_stride,
    scales,  # the scales in the first block of an int8 cache, or None
    tables,
    table_starts,
    seq,
    length,
    keys,  # [positions, KV_HEADS, SIZE]
    values,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
):
    """Copy `KEYS` positions of one KV head of a sequence out of the paged cache."""
    positions, kv_head = tl.program_id(0) * KEYS + tl.arange(0, KEYS), tl.program_id(1)
    real = positions < length
    table = tables + tl.load(table_starts + seq)
    blocks = tl.load(table + positions // BLOCK, real, 0).to(tl.int64)
    rows = (positions * KV_HEADS + kv_head) * SIZE
    for part in tl.static_range(2):
        entries = (part * KV_HEADS + kv_head) * BLOCK + positions % BLOCK
        heads = load_heads(cache, blocks * cache_stride + entries * SIZE, real, SIZE, PADDED)
        if scales is not None:
            pointers = scales + blocks * (cache_stride // 4) + entries
            heads = heads * tl.load(pointers, real, 0.0)[:, None]
        store_heads((keys, values)[part], rows, real, heads, SIZE, PADDED)

"""Launches of the Triton kernels in real models' shapes, to be compiled and never run."""

from functools import partial

import torch

from prefixserve.kernels.interface import SCALE_BYTES, Heads, LoraBank, PagedKV

from .gpu_ways import taking
from .quantised import random_quantised

LLAMA_8B = Heads(32, 8, 128)


def launch_matmul(kernels, form, rows, way="Triton,", activations=None):
    """`form` is one of `support.quantised.SHAPES`, or `plain`."""
    plain = torch.zeros(64, 4096)
    weight = plain if form == "plain" else random_quantised(form, 64, 4096, None, activations)
    x = torch.empty(rows, 4096, dtype=kernels.dtype)
    with taking(kernels, way):
        kernels.linear(x, kernels.pack(weight), x[:, :64])


def launch_attention(kernels, heads, tokens, spans=1, window=None, sunk=False, offset=0):
    """`offset` changes the alignment of every index tensor."""
    ints = torch.zeros(offset + tokens + 1, dtype=torch.int32)[offset:]
    pages = PagedKV(ints[: spans + 1], ints[:spans], ints[:spans], ints, ints[:tokens], 16, window)
    qkv = torch.empty(tokens, heads.width, dtype=kernels.dtype)
    values = heads.kv * (heads.cached + SCALE_BYTES * (kernels.cache_dtype == torch.int8))
    [cache] = kernels.allocate_cache(1, 1, 16, values)
    sinks = torch.zeros(heads.queries) if sunk else None
    kernels.paged_attention(qkv, heads, 1.0, cache, pages, qkv, sinks)


def launch_adapters(kernels, tokens, outputs=(4096, 1024, 1024), offset=0):
    floats, ints = partial(torch.empty, dtype=kernels.dtype), torch.zeros(offset + tokens + 2).int()
    ranks, slots = ints[offset:].split([2, tokens])
    banks = [LoraBank(floats(2, 64, 4096), floats(2, 64, count), ranks) for count in outputs]
    outs = floats(tokens, sum(outputs)).split(outputs, 1)
    kernels.add_loras(floats(tokens, 4096), banks, slots, outs)

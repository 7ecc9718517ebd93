"""Drives a back end's paged cache through its public operations; the layout stays opaque."""

import math
import random
from itertools import accumulate

import torch

from prefixserve.kernels.interface import SCALE_BYTES, PagedKV, Rotation


def rotary_table(positions, size):
    angles = torch.arange(positions)[:, None] * 1e4 ** -(torch.arange(size // 2) / (size // 2))
    return torch.cat([angles.cos(), angles.sin()], 1)


def random_qkv(tokens, heads, dtype=torch.float32):
    return torch.randn(tokens, heads.width).to(dtype)


class PagedSequences:
    """Sequences of known `qkv` rows, in shuffled blocks of a cache that starts full of NaN."""

    def __init__(self, kernels, heads, sequences, block_size=16, window=None, norms=None):
        self.kernels, self.heads, self.sequences = kernels, heads, sequences
        self.block_size, self.window, self.norms = block_size, window, norms
        needs = [math.ceil(len(rows) / block_size) for rows in sequences]
        self.spare = sum(needs)  # the first of as many blocks again, which no table names
        free = random.Random(0).sample(range(self.spare), self.spare)
        self.tables = [[free.pop() for _ in range(need)] for need in needs]
        values = heads.kv * (heads.cached + SCALE_BYTES * (kernels.cache_dtype == torch.int8))
        self.cache = kernels.allocate_cache(2, 2 * self.spare, block_size, values)
        self.cache.view(torch.int8).fill_(-1)  # NaN in every float type
        table = rotary_table(max(map(len, sequences)), heads.size)
        self.rotation = Rotation(table.to(kernels.device))
        self.sinks = None
        self.fed = [0] * len(sequences)

    def feed(self, counts, padding=0):
        """Store and attend to the next `counts[i]` tokens of each sequence, in the second layer."""
        kernels, heads = self.kernels, self.heads
        spans = [range(fed, fed + count) for fed, count in zip(self.fed, counts, strict=True)]
        self.fed = [span.stop for span in spans]
        rows = [self.sequences[i][span.start : span.stop] for i, span in enumerate(spans)]
        qkv = torch.cat([*rows, random_qkv(padding, heads)]).to(kernels.device, kernels.dtype)
        positions = self._ints([position for span in spans for position in span] + [0] * padding)
        pages, layer = self._pages(spans, padding), self.cache[1]
        queries = qkv[:, : heads.queries * heads.size]
        out = qkv.new_full((len(qkv), heads.queries * heads.value_size), math.nan)
        kernels.rotate_and_store(qkv, heads, positions, self.rotation, layer, pages, self.norms)
        kernels.paged_attention(queries, heads, heads.size**-0.5, layer, pages, out, self.sinks)
        return out[: sum(counts)]

    def _pages(self, spans, padding):
        size, slots, tables = self.block_size, [], []
        for span, table in zip(spans, self.tables, strict=True):
            slots += [table[position // size] * size + position % size for position in span]
            released = max(0, span.start + 1 - self.window) // size if self.window else 0
            tables += [-1] * released + table[released:]
        return PagedKV(
            starts=self._ints([0, *accumulate(map(len, spans))]),
            lengths=self._ints([span.stop if span else 0 for span in spans]),
            table_starts=self._ints([0, *accumulate(map(len, self.tables))][:-1]),
            tables=self._ints(tables),
            slots=self._ints(slots + [-1] * padding),
            block_size=size,
            window=self.window,
        )

    def _ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.kernels.device)

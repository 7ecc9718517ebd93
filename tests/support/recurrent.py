"""Runs steps of one recurrent layer on a back end."""

from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import torch

from prefixserve.kernels.recurrent import (
    Coefficients,
    RecurrentInputs,
    RecurrentMetadata,
    RecurrentState,
)


class Chunk(NamedTuple):
    """`saves` and `logs` are by token."""

    tokens: range
    source: int = -1
    saves: dict = {}  # noqa: RUF012
    logs: dict = {}  # noqa: RUF012
    replays: tuple = ()


class Layer:
    """Random weights and tokens, the same on each back end, and a memory full of NaN."""

    def __init__(self, kernels, shape, dtype=None, tokens=40):
        def random(*size):
            return torch.randn(size, generator=generator).to(kernels.device)

        self.kernels, self.shape = kernels, shape
        generator, channels, heads = torch.Generator().manual_seed(0), shape.channels, shape.heads
        skips = random(heads) if shape.rule == "mamba2" else None
        filters, rates = random(shape.taps, channels), -(random(heads) - 2).exp()
        self.weights = Coefficients(filters, random(channels), random(heads), rates, skips)
        self.tokens = random(tokens, 1 + channels + 2 * heads).to(dtype or kernels.dtype)
        self.tokens[5, -2 * heads :] = 100  # softplus must not overflow
        self.tokens[7, -2 * heads :] = -100
        slots, log = (random(6, 2, n) * torch.nan for n in (shape.state_values, shape.log_values))
        self.memory = RecurrentState(slots[:, 0], log[:, 1])

    def step(self, *chunks, padding=0):
        """Each chunk's outputs. With `padding`, so many empty chunks and unused tokens follow."""

        def ints(values, *tail):
            return torch.tensor([*values, *tail], dtype=torch.int32, device=self.kernels.device)

        shape, unused = self.shape, [-1] * padding
        chunks = (*chunks, *[Chunk(range(0))] * padding)
        metadata = RecurrentMetadata(
            ints(accumulate((len(chunk.tokens) for chunk in chunks), initial=0)),
            ints(chunk.source for chunk in chunks),
            ints((chunk.saves.get(at, -1) for chunk in chunks for at in chunk.tokens), *unused),
            ints((chunk.logs.get(at, -1) for chunk in chunks for at in chunk.tokens), *unused),
            ints(accumulate((len(chunk.replays) for chunk in chunks), initial=0)),
            ints((row for chunk in chunks for row in chunk.replays), -1),
        )
        on_host = (each.cpu() for each in vars(metadata).values() if each is not None)
        metadata = replace(metadata, host=RecurrentMetadata(*on_host))
        fed = self.tokens[[at for chunk in chunks for at in chunk.tokens] + unused]
        fed = fed.to(self.kernels.dtype)
        channels, steps, strengths = fed[:, 1:].split([shape.channels, *[shape.heads] * 2], 1)
        inputs = RecurrentInputs(channels, steps, strengths if shape.rule == "delta" else None)
        prepared = fed.new_empty(len(fed), shape.prepared_values, dtype=torch.float32)
        out = fed.new_empty(len(fed), shape.heads * shape.value_size)
        self.kernels.recur(inputs, shape, self.weights, self.memory, metadata, prepared, out)
        return out.split([*(len(chunk.tokens) for chunk in chunks), padding])[
            : len(chunks) - padding
        ]

    def state(self, slot):
        shape = self.shape
        return self.memory.slots[slot, : shape.matrix_values + (shape.taps - 1) * shape.channels]

"""Describes sampling rows in plain Python, and runs them on a back end."""

import math
from dataclasses import dataclass, field, fields
from itertools import accumulate, pairwise

import numpy as np
import torch

from prefixserve.kernels.sampling import (
    Logprobs,
    Mode,
    SamplerOutput,
    SamplingMetadata,
    Strategy,
)

_UNWRITTEN = -77


@dataclass
class Row:
    logits: list  # one row of logits for each position
    drafts: list = field(default_factory=list)
    mode: Mode = Mode.VERIFY
    position: int = 10
    key: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition: float = 1.0
    frequency: float = 0.0
    presence: float = 0.0
    prompt_length: int = 0
    min_length: int = 0
    max_length: int = 2**30
    stops: list = field(default_factory=list)
    bias: dict = field(default_factory=dict)
    history: list = field(default_factory=list)
    allowed: list | None = None  # for each position, the tokens that its mask allows, or None


def stage(rows, device):
    """The logits and the sampling metadata of `rows`, and an output that is yet to be written."""
    logits = [
        torch.as_tensor(logits_row, dtype=torch.float32)
        for row in rows
        for logits_row in row.logits
    ]
    logits = torch.stack(logits) if logits else torch.empty(0, 8)
    allowed = [tokens for row in rows for tokens in row.allowed or [None] * len(row.logits)]
    masked = [logits_row for logits_row, tokens in enumerate(allowed) if tokens is not None]
    bits = np.zeros((len(masked), 32 * math.ceil(logits.shape[1] / 32)), dtype=bool)
    mask_rows = [-1] * len(allowed)
    for at, logits_row in enumerate(masked):
        bits[at, list(allowed[logits_row])] = True
        mask_rows[logits_row] = at
    words = np.packbits(bits, axis=1, bitorder="little").view(np.int32)

    def tensor(values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=device)

    def column(name, dtype=torch.int32):
        return tensor([getattr(row, name) for row in rows], dtype)

    def starts(name):
        return tensor([0, *accumulate(len(getattr(row, name)) for row in rows)])

    def joined(name):
        return tensor([value for row in rows for value in getattr(row, name)])

    metadata = SamplingMetadata(
        starts=starts("logits"),
        drafts=tensor([draft for row in rows if len(row.logits) for draft in [*row.drafts, -1]]),
        modes=column("mode"),
        positions=column("position"),
        keys=column("key", torch.int64),
        temperatures=column("temperature", torch.float32),
        top_ks=column("top_k"),
        top_ps=column("top_p", torch.float32),
        min_ps=column("min_p", torch.float32),
        repetition_penalties=column("repetition", torch.float32),
        frequency_penalties=column("frequency", torch.float32),
        presence_penalties=column("presence", torch.float32),
        prompt_lengths=column("prompt_length"),
        min_lengths=column("min_length"),
        max_lengths=column("max_length"),
        stop_starts=starts("stops"),
        stops=joined("stops"),
        bias_starts=starts("bias"),
        bias_tokens=joined("bias"),
        biases=tensor([bias for row in rows for bias in row.bias.values()], torch.float32),
        history_starts=starts("history"),
        history=joined("history"),
        mask_rows=tensor(mask_rows),
        masks=torch.from_numpy(words).to(device),
    )
    assert len(metadata.drafts) == len(logits)
    sizes = len(logits), len(rows)
    return (
        logits.to(device),
        metadata,
        SamplerOutput(*(tensor([_UNWRITTEN] * size) for size in sizes)),
    )


def verify(kernels, rows, strategy=Strategy.TARGET_MATCH, window=0):
    """Return the tokens of each row, checking that the inputs survive and unused slots hold -1."""
    logits, metadata, out = stage(rows, kernels.device)
    inputs = [logits, *(getattr(metadata, item.name) for item in fields(metadata))]
    before = [tensor.clone() for tensor in inputs]
    kernels.sample(logits, metadata, strategy, window, out)
    torch.testing.assert_close(inputs, before, rtol=0, atol=0, equal_nan=True)

    tokens, emitted = out.tokens.tolist(), []
    bounds = pairwise(metadata.starts.tolist())
    for (start, end), count in zip(bounds, out.counts.tolist(), strict=True):
        assert 0 <= count <= end - start
        assert tokens[start + count : end] == [-1] * (end - start - count)
        emitted.append(tokens[start : start + count])
    return emitted


def logprobs(kernels, logits, tokens, counts):
    """For each row that is not skipped: the chosen value, the best tokens and their values."""
    rows, width, device = len(tokens), max([0, *counts]), kernels.device
    out = Logprobs(
        torch.zeros(rows, device=device),
        torch.zeros(rows, width, dtype=torch.int32, device=device),
        torch.zeros(rows, width, device=device),
    )
    asked = (torch.tensor(x, dtype=torch.int32, device=device) for x in (tokens, counts))
    kernels.logprobs(logits.to(device), *asked, out)
    return [
        (
            out.chosen[row].item(),
            out.top_tokens[row, :count].tolist(),
            out.top_values[row, :count].tolist(),
        )
        for row, (token, count) in enumerate(zip(tokens, counts, strict=True))
        if token >= 0 and count >= 0
    ]


def random_row(rng, vocabulary):
    """A row that mixes every rule, with ties, -inf and NaN among its logits."""

    def sometimes(value, otherwise, chance=0.35):
        return value if rng.random() < chance else otherwise

    def some_tokens(most):
        return rng.choice(vocabulary, rng.integers(1, min(most, vocabulary) + 1), False).tolist()

    logits = rng.normal(0, rng.choice([0.5, 3, 8]), (rng.integers(0, 5), vocabulary))
    logits = sometimes(logits.round(), logits)
    for poison in (-math.inf, math.nan):
        logits[rng.random(logits.shape) < sometimes(0.1, 0)] = poison
    ranked = np.argsort(-np.nan_to_num(logits, nan=-math.inf), axis=1, kind="stable")
    likely = ranked[:, :3].flatten().tolist() or [0]
    history = sometimes(rng.choice(likely + some_tokens(8), 20).tolist(), [])
    return Row(
        logits=list(torch.from_numpy(logits).float()),
        drafts=[int(best[min(rng.choice([0, 0, 0, 1, 2]), len(best) - 1)]) for best in ranked[:-1]],
        mode=sometimes(Mode.REFUSE, Mode.VERIFY, 0.15),
        position=20,
        key=int(rng.integers(-(2**63), 2**63)),
        temperature=float(rng.choice([0, 0.3, 0.7, 1, 2])),
        top_k=sometimes(int(rng.choice([1, 2, 7, 50, vocabulary // 2, vocabulary + 5])), 0),
        top_p=sometimes(float(rng.choice([0.013, 0.53, 0.91, 0.987])), 1.0, 0.5),
        min_p=sometimes(float(rng.choice([0.001, 0.1, 1])), 0.0),
        repetition=sometimes(1.25, 1.0, 0.6) if history else 1.0,
        frequency=sometimes(0.5, -0.25, 0.6) if history else 0.0,
        presence=sometimes(0.75, 0.0, 0.6) if history else 0.0,
        prompt_length=int(rng.integers(0, 21)),
        min_length=sometimes(22, 0),
        max_length=sometimes(int(rng.integers(21, 25)), 100),
        stops=sometimes(rng.choice(likely, 2).tolist(), []),
        bias=sometimes({token: float(rng.integers(-9, 9)) for token in some_tokens(40)}, {}),
        history=history,
        allowed=sometimes([sometimes(None, some_tokens(vocabulary)) for _ in logits], None, 0.25),
    )

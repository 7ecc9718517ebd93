"""The delta rule for long query chunks by flash-linear-attention. The call follows its version 0.5.

The library returns only its last state, so a chunk is cut into *runs* that end where a state is
saved. That needs the metadata on the host, so a CUDA graph cannot take this path.
"""

from importlib import import_module
from typing import NamedTuple

import torch
from torch import Tensor

from ...recurrent import LENGTH_EPS, RecurrentMetadata
from .chunks import CHUNK
from .problem import Problem

NAME = "flash-linear-attention"
_LEAST_DECAY = 1e-12  # A decay of 0 would put infinities into the library's sums of logs.


class Run(NamedTuple):
    """Consecutive tokens of a step, with the slots of the states before and after them, or -1."""

    start: int
    end: int
    source: int
    target: int


def chunked_runs(host: RecurrentMetadata) -> list[Run]:
    """Return the runs of the sequences that the token-by-token scan leaves to a scan by chunks."""
    is_chunked = (host.starts.diff() >= CHUNK.value) & (host.replay_starts.diff() == 0)
    runs = []
    for seq in is_chunked.nonzero().flatten().tolist():
        start, end = host.starts[seq : seq + 2].tolist()
        source = int(host.sources[seq])
        cuts = (host.saves[start : end - 1] >= 0).nonzero().flatten() + start + 1
        for cut in [*cuts.tolist(), end]:
            target = int(host.saves[cut - 1])
            runs.append(Run(start, cut, source, target))
            start, source = cut, target
    return runs


def scan_by_library(problem: Problem, runs: list[Run]) -> None:
    """Scan these runs in order. Operands are float16, as in our own scan by chunks."""
    scan = import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    shape = problem.shape
    # Our matrices are the transposes of the library's.
    matrices = problem.state.slots[:, : shape.matrix_values]
    matrices = matrices.unflatten(1, (shape.heads, shape.value_size, shape.key_size)).mT
    sections = [2 * shape.groups * shape.key_size, shape.heads * shape.value_size]
    for run in runs:
        rows = problem.prepared[None, run.start : run.end, : shape.channels + 2 * shape.heads]
        pairs, values, decays, gains = rows.split([*sections, shape.heads, shape.heads], 2)
        pairs = _normalised(pairs.unflatten(2, (2, shape.groups, shape.key_size))).half()
        queries, keys = pairs.repeat_interleave(shape.heads // shape.groups, 3).unbind(2)
        # A missing state would make the library compile other kernels, which no trial has checked.
        before = matrices[run.source] if run.source >= 0 else torch.zeros_like(matrices[0])
        outputs, after = scan(
            queries,
            keys,
            values.unflatten(2, (shape.heads, shape.value_size)).half(),
            g=decays.clamp(min=_LEAST_DECAY).log(),
            beta=gains.half(),
            scale=shape.key_size**-0.5,
            initial_state=before[None].contiguous(),
            output_final_state=True,
        )
        problem.out[run.start : run.end].copy_(outputs[0].flatten(1))
        if run.target >= 0:
            matrices[run.target].copy_(after[0])


def _normalised(x: Tensor) -> Tensor:
    lengths = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return x * (lengths.square() + LENGTH_EPS).rsqrt()

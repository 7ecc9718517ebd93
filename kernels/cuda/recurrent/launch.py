"""Launches the recurrent layers' CUDA kernels, which are compiled for each shape of layer."""

from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...accuracy import TOLERANCES
from ...recurrent import (
    Coefficients,
    Recurrence,
    RecurrentInputs,
    RecurrentKernels,
    RecurrentMetadata,
    RecurrentState,
)
from ...reference.recurrent import ReferenceRecurrent
from ..attention.softmax import padded
from ..gpu import Gpu
from ..libraries import installed_libraries
from ..programs import gated_norm_program, recurrent_program, recurrent_teams
from ..raw import RawKernel, load_program
from ..tuning import Trial, Way
from . import library
from .chunks import CHUNK, FACTORS, prepare_chunks, scan_chunks
from .problem import Problem

_WARP = 32
_THREADS = 128
_NORM_THREADS = 1024
_SPAN_TOKENS = 32  # that one thread convolves
_LIBRARY_TOKENS = 8  # for each SM; shorter runs do not repay the library's launches
_UNLIMITED = 2**30


class ChunkTiling(NamedTuple):
    """The value columns in a program of the chunked scan, and Triton's launch options for it."""

    columns: int
    warps: int
    stages: int


class CudaRecurrent(RecurrentKernels):
    """The recurrent operations of `CudaKernels`."""

    gpu: Gpu
    dtype: torch.dtype
    batch_invariant: bool

    def recur(
        self,
        inputs: RecurrentInputs,
        shape: Recurrence,
        weights: Coefficients,
        state: RecurrentState,
        metadata: RecurrentMetadata,
        prepared: Tensor,
        out: Tensor,
    ) -> None:
        problem = Problem(inputs, shape, weights, state, metadata, prepared, out)
        self._convolve(problem)
        if not shape.heads:
            return
        tiling = self._chunk_tiling(problem)
        if runs := self._library_runs(problem, tiling):
            self._scan_tokens(problem, chunked_from=CHUNK.value)
            library.scan_by_library(problem, runs)
        else:
            self._scan(problem, tiling)

    def _convolve(self, problem: Problem) -> None:
        """Convolve each sequence's first span of tokens, and then all its other spans at once."""
        inputs, shape, weights = problem.inputs, problem.shape, problem.weights
        num_seqs = len(problem.metadata.sources)
        span = max(_SPAN_TOKENS, shape.taps)
        launches = [(num_seqs, _UNLIMITED, False)]
        if problem.longest > span:
            launches = [(num_seqs, span, False), (-(-len(problem.out) // span), span, True)]
        for blocks, span_tokens, later in launches:
            self._recurrent(shape)["convolve"](
                (-(-(shape.channels + 2 * shape.heads) // _THREADS), blocks),
                _THREADS,
                *(inputs.channels, inputs.steps, inputs.strengths),
                *(weights.filters, weights.filter_bias, weights.step_bias, weights.rates),
                *(problem.state.slots, problem.state.log, problem.metadata),
                *((problem.prepared, None) if shape.heads else (None, problem.out)),
                *(num_seqs, span_tokens, later),
            )

    def _may_chunk(self, problem: Problem) -> bool:
        """Chunks round more coarsely than float16 and float32 models allow."""
        is_allowed = self.dtype == torch.bfloat16 and not self.batch_invariant
        return is_allowed and problem.longest >= CHUNK.value

    def _chunk_tiling(self, problem: Problem) -> ChunkTiling | None:
        """Return how to scan the step's long sequences by chunks, or None to go token by token."""
        shape = problem.shape
        if not self._may_chunk(problem):
            return None
        ways: dict[str, ChunkTiling | None] = {
            f"chunks, {tiling.columns} columns": tiling
            for tiling in _chunk_tilings(shape, self.gpu.warp_groups)
        }
        ways["token by token"] = None
        trial = partial(self._trial, shape, CHUNK.value + 4 * self.gpu.processors, self._scan)
        return self.gpu.tuner.choose(_operation(shape), "prefill", ways, trial)

    def _library_runs(self, problem: Problem, tiling: ChunkTiling | None) -> list[library.Run]:
        """Return the runs that flash-linear-attention takes, if it beat our kernels."""
        shape, fewest_tokens = problem.shape, _LIBRARY_TOKENS * self.gpu.processors
        is_long = self._may_chunk(problem) and problem.longest >= fewest_tokens
        if not is_long or shape.rule != "delta" or library.NAME not in installed_libraries():
            return []
        tokens = CHUNK.value + 2 * fewest_tokens

        def scan(seeded: Problem, by_library: bool) -> None:
            if by_library:
                library.scan_by_library(seeded, [library.Run(0, tokens, source=0, target=-1)])
            else:
                self._scan(seeded, tiling)

        # The tuner is asked whatever the runs are, since the steps that tune a worker have none.
        ways = {"our kernels": False, library.NAME: True}
        trial = partial(self._trial, shape, tokens, scan)
        by_library = self.gpu.tuner.choose(_operation(shape), "long prompts", ways, trial)
        if not by_library or not problem.metadata.host:
            return []
        runs = library.chunked_runs(problem.metadata.host)
        return runs if sum(run.end - run.start for run in runs) >= fewest_tokens * len(runs) else []

    def _trial(
        self, shape: Recurrence, tokens: int, scan: Callable[[Problem, Way], None]
    ) -> Trial[Way]:
        """Return a trial that continues from a saved state, and leaves that state as it is."""
        for expected in Problem.continued(shape, tokens, torch.float32, torch.device("cpu")):
            ReferenceRecurrent().recur(**vars(expected))
        earlier, problem = Problem.continued(shape, tokens, self.dtype, self.gpu.device)
        self.recur(**vars(earlier))
        self._convolve(problem)
        wanted = expected.out.to(self.gpu.device)
        return Trial(partial(scan, problem), problem.out, wanted, TOLERANCES[self.dtype])

    def _scan(self, problem: Problem, tiling: ChunkTiling | None) -> None:
        self._scan_tokens(problem, chunked_from=CHUNK.value if tiling else _UNLIMITED)
        if tiling:
            _scan_chunks(self.gpu, problem, tiling)

    def _scan_tokens(self, problem: Problem, chunked_from: int) -> None:
        """Scan the sequences that have replays, or fewer tokens than `chunked_from`."""
        shape = problem.shape
        team, teams = recurrent_teams(shape)
        self._recurrent(shape)["scan"](
            (shape.heads * -(-shape.value_size // teams), len(problem.metadata.sources)),
            team * teams,
            *(problem.prepared, problem.weights.skips, problem.state.slots, problem.state.log),
            *(problem.metadata, problem.out, chunked_from),
        )

    def gated_norm(
        self, x: Tensor, gates: Tensor, weight: Tensor, size: int, eps: float, gate_first: bool
    ) -> None:
        grid = (len(x), x.shape[1] // size)
        threads = min(_NORM_THREADS, size + -size % _WARP)
        self._gated_norm(grid, threads, x, gates, weight, size, eps, gate_first)

    @cached_property
    def _recurrent(self) -> Callable[[Recurrence], dict[str, RawKernel]]:
        gpu, dtype = self.gpu, self.dtype
        return cache(lambda shape: load_program(gpu, recurrent_program(dtype, shape), dtype))

    @cached_property
    def _gated_norm(self) -> RawKernel:
        return load_program(self.gpu, gated_norm_program(self.dtype), self.dtype)["gated_norm"]


def _operation(shape: Recurrence) -> str:
    """Return the tuner's name for the scan of this shape."""
    sizes = f"{shape.heads}/{shape.groups} heads of {shape.key_size} by {shape.value_size}"
    return f"{shape.rule} scan, {sizes}"


def _chunk_tilings(shape: Recurrence, warp_groups: bool) -> list[ChunkTiling]:
    """Return the tilings that fit the card's registers and shared memory, the default first."""
    if shape.key_size <= 128 and warp_groups:
        return [ChunkTiling(64, 4, 3), ChunkTiling(32, 4, 3)]
    if shape.key_size <= 256 and warp_groups:
        return [ChunkTiling(32, 4, 3)]
    # A third stage would not fit the 99 KiB of the smallest shared memory.
    return [ChunkTiling(32, 4, 2)] if shape.key_size <= 128 else []


def _scan_chunks(gpu: Gpu, problem: Problem, tiling: ChunkTiling) -> None:
    """Scan the sequences that have at least a chunk of tokens, and no replays."""
    shape, metadata, out = problem.shape, problem.metadata, problem.out
    num_seqs, slots = len(metadata.sources), problem.state.slots
    is_delta = int(shape.rule == "delta")
    chunk, slices = CHUNK.value, -(-shape.value_size // tiling.columns)
    most_seqs = min(num_seqs, len(out) // chunk)
    chunks = len(out) // chunk + most_seqs
    # The delta rule subtracts nearly equal values, and keeps its state to the size of the values,
    # so it takes the finer type. A Mamba2 state is a sum, which needs the range of bfloat16.
    operands = partial(gpu.empty, chunks, dtype=torch.float16 if is_delta else torch.bfloat16)
    shared = (
        *(metadata.starts, metadata.replay_starts, num_seqs),
        operands(shape.groups, 2, chunk, padded(shape.key_size)),
        operands(shape.heads, slices, tiling.columns, chunk),
        operands(shape.heads, 1 + is_delta, chunk, chunk),
        gpu.empty(chunks, shape.heads, FACTORS.value, chunk),
    )
    sizes = {
        "HEADS": shape.heads,
        "GROUPS": shape.groups,
        "KEY_SIZE": shape.key_size,
        "PADDED": padded(shape.key_size),
        "VALUE_SIZE": shape.value_size,
        "SLICES": slices,
        "COLUMNS": tiling.columns,
        "DELTA": is_delta,
    }
    gpu.launch_triton(
        prepare_chunks,
        (shape.heads, chunks),
        *(problem.prepared, problem.prepared.stride(0), *shared),
        **dict(zip(("QUERIES_AT", "KEYS_AT", "VALUES_AT"), shape.offsets, strict=True)),
        CHANNELS=shape.channels,
        num_warps=4 if shape.key_size <= 128 else 8,
        **sizes,
    )
    gpu.launch_triton(
        scan_chunks,
        (shape.heads * slices, most_seqs),
        *(*shared, metadata.sources, metadata.saves, problem.weights.skips),
        *(slots, slots.stride(0), out, out.stride(0)),
        STAGES=tiling.stages,
        num_stages=tiling.stages,
        num_warps=tiling.warps,
        **sizes,
    )

"""Joins the .cu files into the programs that NVRTC compiles, with their constants from Python."""

from collections.abc import Iterable
from pathlib import Path
from typing import get_args

import torch

from ..experts import MAX_EXPERTS
from ..linear import Activation
from ..recurrent import LENGTH_EPS, Recurrence
from ..sampling import MAX_SCORE, Mode, Strategy

SOURCES = Path(__file__).parent / "csrc"
ACTIVATIONS: tuple[Activation, ...] = get_args(Activation)
_ACTIVATION_CODES = [(kind.upper(), code) for code, kind in enumerate(ACTIVATIONS)]
SURVEY_WORDS = 145  # the size of a `Survey`, in 64-bit words
ELEMENT_TYPES = {
    torch.bfloat16: "#include <cuda_bf16.h>\nusing T = __nv_bfloat16;",
    torch.float16: "#include <cuda_fp16.h>\nusing T = __half;",
    torch.float32: "using T = float;",
}


def layer_program(dtype: torch.dtype, lanes: int) -> str:
    """Return the source of the norms, activations and cache writes, for packs of `lanes`."""
    prelude = [
        ELEMENT_TYPES[dtype],
        f"constexpr int LANES = {lanes};",
        _constants(_ACTIVATION_CODES),
    ]
    headers = "block.cuh", "packs.cuh", "activations.cuh"
    return _joined(prelude, *headers, "layers.cu", "cache.cu", "elementwise.cu")


def sampling_program() -> str:
    """Return the source of sampling, draft verification and logprobs."""
    prelude = [
        f"constexpr float MAX_SCORE = {MAX_SCORE}f;",
        _constants((member.name, member.value) for member in (*Strategy, *Mode)),
        _constants([("SURVEY_WORDS", SURVEY_WORDS)]),
    ]
    headers = ("block.cuh", "scores.cuh", "survey.cuh")
    return _joined(prelude, *headers, "sampling.cu", "survey.cu", "logprobs.cu")


def experts_program(dtype: torch.dtype) -> str:
    """Return the source of the kernels around the experts' matmuls."""
    prelude = [ELEMENT_TYPES[dtype], _constants([("MAX_EXPERTS", MAX_EXPERTS)])]
    return _joined(prelude, "block.cuh", "experts.cu")


def few_rows_program(
    dtype: torch.dtype, values: dict[str, int], arrays: dict[str, list[int]], threads: int
) -> str:
    """Return the source of the matmul of a few rows, for one format and one tiling."""
    prelude = [
        ELEMENT_TYPES[dtype],
        _constants([("HALF", int(dtype == torch.float16)), *_ACTIVATION_CODES, *values.items()]),
        *(f"constexpr int {name}[] = {{{str(row)[1:-1]}}};" for name, row in arrays.items()),
    ]
    source = _joined(prelude, "block.cuh", "ptx.cuh", "activations.cuh", "codes.cuh", "few_rows.cu")
    return source.replace("THREADS", str(threads))  # `raw.py` reads a launch bound as a number.


def recurrent_program(dtype: torch.dtype, shape: Recurrence) -> str:
    """Return the source of the convolution and the scan, for one shape of recurrent layer."""
    team, teams = recurrent_teams(shape)
    sizes = ("groups", "heads", "key_size", "value_size", "taps", "channels", "prepared_values")
    values = (
        {name.upper(): getattr(shape, name) for name in sizes}
        | dict(zip(("QUERIES_AT", "KEYS_AT", "VALUES_AT"), shape.offsets, strict=True))
        | {"DELTA": int(shape.rule == "delta"), "TEAM": team, "TEAMS": teams}
        | {"LANES": 1 if any(size % 4 for size in (shape.key_size, *shape.offsets)) else 4}
    )
    eps = f"constexpr float LENGTH_EPS = {LENGTH_EPS}f;"
    prelude = [ELEMENT_TYPES[dtype], _constants(values.items()), eps]
    scan = ["scan.cu"] if shape.heads else []
    return _joined(prelude, "block.cuh", "packs.cuh", "recurrent.cu", *scan)


def gated_norm_program(dtype: torch.dtype) -> str:
    """Return the source of the norm that follows a recurrent layer."""
    return _joined([ELEMENT_TYPES[dtype]], "block.cuh", "gated_norm.cu")


def recurrent_teams(shape: Recurrence) -> tuple[int, int]:
    """Return how many threads share a column of a state matrix, and the columns in a block."""
    team = min(32, 1 << ((shape.key_size - 1) // 16).bit_length())  # 16 rows in each thread
    return team, min(32, 128 // team)


def _constants(values: Iterable[tuple[str, int]]) -> str:
    return "\n".join(f"constexpr int {name} = {value};" for name, value in values)


def _joined(prelude: list[str], *names: str) -> str:
    # The files are pasted in, since CuPy's disk cache would miss a change to an included file.
    files = [f'#line 1 "{name}"\n{(SOURCES / name).read_text("utf-8")}' for name in names]
    return "\n".join(prelude + files)

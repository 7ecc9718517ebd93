"""The emulator catches the bugs that it is there to catch, when they are planted."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from prefixserve.kernels.cuda import programs
from prefixserve.kernels.cuda.raw import load_program
from support.emulator import EmulatedGpu, emulated_kernels
from support.emulator.process import KernelFault
from support.sampling import Row, random_row, verify

BARRIERS = [
    (name, number)
    for name in ("block.cuh", "scores.cuh", "sampling.cu")
    for number, line in enumerate((programs.SOURCES / name).read_text().splitlines(), 1)
    if "__syncthreads" in line
]
PLANTED = {
    # The mistake, in the real source, and what the emulator says of it.
    "global overrun": ("layer_norm", "heap-buffer-overflow"),
    "shared overrun": ("rms_norm", "out of bounds|global-buffer-overflow"),
    "misaligned pack": ("activate", "misaligned address"),
    "divergent barrier": ("embed", "diverged"),
}


@pytest.fixture(scope="module")
def spoiled_program():
    """One build holds all the mistakes, each in a kernel of its own."""
    source = programs.layer_program(torch.float32, 4)
    for right, wrong in {
        "load(bias + column)": "load(bias + column + LANES)",
        "__shared__ V of_warp[WARP]": "__shared__ V of_warp[2]",
        "x_stride + column), ups": "x_stride + column + 1), ups",
        "  table += tokens": "  if (threadIdx.x < 32) __syncthreads();\n  table += tokens",
    }.items():
        assert source.count(right) == 1
        source = source.replace(right, wrong)
    return source


@pytest.mark.parametrize("mistake", PLANTED)
def test_a_planted_mistake_is_reported(spoiled_program, mistake):
    name, report = PLANTED[mistake]
    x, weight, tokens = torch.ones(2, 256), torch.ones(256), torch.zeros(2, dtype=torch.int32)
    threads, arguments = {
        "layer_norm": (64, (x, None, weight, weight.clone(), 0.1, x, 256)),
        "rms_norm": (96, (x, None, weight, 0.1, x, 256)),
        "activate": (32, (x, 0, None, x, 128)),
        "embed": (64, (tokens, x, 1.0, x, 256)),
    }[name]
    kernel = load_program(EmulatedGpu(), spoiled_program, torch.float32)[name]
    with pytest.raises(KernelFault, match=report):
        kernel((2,), threads, *arguments)


@pytest.fixture(scope="module")
def rows():
    """Random rows, and some in which every step decides the winner."""
    rng, vocabulary = np.random.default_rng(0), 2000
    rows = [random_row(rng, vocabulary) for _ in range(10)]
    for logits in torch.from_numpy(rng.normal(size=(12, vocabulary))):
        best = logits.topk(120).indices.tolist()
        rule = {"history": best[::2], "presence": 9, "bias": dict.fromkeys(best[1::4], -9.0)}
        rows.append(Row([logits], temperature=1, top_k=3, top_p=0.7, **rule))
    # The least miscount in top-k lets in all the tokens that lie one step below 1.25.
    close = torch.full((vocabulary,), 1.25 - 2**-23)
    close[[5, 999, 1950]] = 1.3
    rows += [Row([close], temperature=1, top_k=3, key=key) for key in range(4)]
    # Any of the prompt's tokens that loses its repetition penalty wins.
    for logits in torch.from_numpy(rng.normal(size=(4, vocabulary))):
        prompt = logits.topk(120).indices.tolist()
        rows.append(Row([logits], history=prompt, prompt_length=len(prompt), repetition=9))
    return rows


def test_with_every_barrier_the_rows_come_out_right(reference, rows):
    assert verify(emulated_kernels(torch.float32), rows) == verify(reference, rows)


@pytest.mark.parametrize("barrier", BARRIERS, ids=lambda place: "{}:{}".format(*place))
def test_without_any_one_barrier_they_do_not(reference, rows, barrier):
    kernels = emulated_kernels(torch.float32, missing_barrier=barrier)
    with pytest.raises(AssertionError):
        assert verify(kernels, rows) == verify(reference, rows)


def test_a_triton_overrun_is_reported():
    @triton.jit
    def clear(x):
        tl.store(x + tl.arange(0, 16), 0.0)

    with pytest.raises(Exception, match="out of bounds"):
        EmulatedGpu().launch_triton(clear, (1,), torch.ones(16)[:15])


def test_reading_a_device_value_spoils_a_recording():
    with pytest.raises(AssertionError, match="during a capture"):
        EmulatedGpu().capture(torch.ones(1).item)

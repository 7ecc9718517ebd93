"""Layouts that use every branch of the widening. `bench/gpu/compile_all.py` builds them all."""

import pytest
import torch

from prefixserve.kernels.cuda.matmul import few_rows
from prefixserve.kernels.cuda.matmul.layouts import DEPTH, pack
from prefixserve.kernels.quantised import Fp8Activations
from support.emulator import emulated_kernels
from support.gpu_compilers import assembled, faults, main_loop, raw_spills, triton_target
from support.gpu_launches import launch_matmul
from support.quantised import random_quantised


def layout_of(form):
    return pack(random_quantised(form, 16, 4096), None, torch.bfloat16, "cpu").blocks[0].layout


@pytest.mark.parametrize(
    ("form", "budget"),
    [("q4_k", 6), ("awq", 6), ("gptq", 6), ("mxfp4", 6), ("nvfp4", 6), ("fp8", 3)],
)
def test_decoding_takes_few_instructions_for_each_weight(form, budget):
    """An H100 issues about six instructions in the time that it loads a 4-bit weight."""
    [tiling, *_] = few_rows.tilings(1, 4096)
    cubin, report = assembled(few_rows.program(torch.bfloat16, layout_of(form), tiling), 90)
    loop = main_loop(cubin)
    weights = tiling.stages * tiling.bands * 16 * DEPTH // 32  # of one thread, in one iteration
    products = [at for at, instruction in enumerate(loop) if "HMMA" in instruction]
    assert len(products) == weights // 8
    assert len(loop) <= budget * weights
    assert not any("LDG" in instruction for instruction in loop[products[0] :])  # It loads ahead.
    assert " 0 bytes stack frame" in report


@pytest.mark.parametrize(
    ("form", "dtype", "architecture"), [("q6_k", torch.half, 80), ("iq4_xs", torch.bfloat16, 120)]
)
def test_the_largest_tiling_for_a_few_rows_does_not_spill(form, dtype, architecture):
    [tiling, *_] = few_rows.tilings(few_rows.MAX_ROWS, 4096)
    source = few_rows.program(dtype, layout_of(form), tiling, experts=True, ragged=True)
    assert raw_spills(source, architecture) == []


@pytest.mark.parametrize(
    ("form", "rows", "architecture"), [("q5_1", 1, 86), ("iq4_xs", 1, 90), ("nvfp4", 1, 120)]
)
def test_weights_are_loaded_ahead_and_widened_without_spills(form, rows, architecture):
    kernels = emulated_kernels(torch.bfloat16)
    with triton_target(kernels.gpu, architecture) as compiled:
        launch_matmul(kernels, form, rows)
    assert compiled[0].name == "multiply" and not faults(compiled[0])


def test_inputs_in_fp8_reach_the_8_bit_tensor_cores():
    kernels = emulated_kernels(torch.bfloat16)
    with triton_target(kernels.gpu, 90, only="multiply") as compiled:
        launch_matmul(kernels, "fp8", 256, "Triton in FP8", Fp8Activations())
    assert "e4m3.e4m3" in compiled[0].asm["ptx"] and not faults(compiled[0])

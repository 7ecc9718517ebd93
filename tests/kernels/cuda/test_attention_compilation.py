"""Attention's largest shapes fit the registers and the shared memory of the smallest GPU."""

import pytest
import torch

from prefixserve.kernels.cuda.attention.tilings import Tiling, Tilings
from prefixserve.kernels.interface import Heads
from support.emulator import emulated_kernels
from support.gpu_compilers import faults, loads_ahead, triton_target
from support.gpu_launches import LLAMA_8B, launch_attention

SHAPES = {
    "gemma 4": (Heads(16, 2, 512), torch.bfloat16, False, False),
    "deepseek, int8": (Heads(128, 1, 576, 512), torch.int8, False, False),
    "sinks, int8": (Heads(32, 8, 128), torch.int8, True, False),
    "invariant": (LLAMA_8B, torch.bfloat16, False, True),
}


def compiled_prefill(architecture, heads, cache_dtype=None, sunk=False, invariant=False):
    kernels = emulated_kernels(torch.bfloat16, cache_dtype, invariant, processors=108)
    with triton_target(kernels.gpu, architecture, only="attend_pages") as compiled:
        launch_attention(kernels, heads, 512, sunk=sunk)
    return compiled[0]


@pytest.mark.parametrize("shape", SHAPES)
def test_prefill_loads_ahead_without_spills(shape):
    assert not faults(compiled_prefill(89, *SHAPES[shape]))


def test_a_loop_that_waits_for_its_own_loads_is_noticed(monkeypatch):
    monkeypatch.setattr(Tilings, "wide", lambda _: [Tiling(128, 64, 8, 2, 1)])
    kernel = compiled_prefill(90, LLAMA_8B)
    assert "cp.async.cg" in kernel.asm["ptx"] and not loads_ahead(kernel)

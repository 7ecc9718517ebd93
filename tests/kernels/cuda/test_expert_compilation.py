"""The experts' kernels compile for each supported generation of GPU, here, without one."""

import pytest
import torch
import triton

from prefixserve.kernels.cuda.programs import experts_program
from prefixserve.kernels.experts import ClippedSwiglu, ExpertMlps, Routes
from support.emulator import emulated_kernels
from support.gpu_compilers import (
    ARCHITECTURES,
    SHARED_KIB,
    TENSOR_CORES,
    faults,
    raw_spills,
    triton_target,
)
from support.gpu_ways import taking


def launch(architecture, token_counts, activation="silu", biased=False, dtype=torch.bfloat16):
    """Returns the Triton kernels that were compiled."""
    kernels, count, width, size = emulated_kernels(dtype), 4, 320, 192
    kernels.gpu.launch = lambda *_: None

    def stack(outputs, inputs):
        matrix = kernels.pack(
            torch.zeros(outputs, inputs), torch.zeros(outputs) if biased else None
        )
        return kernels.stack([matrix] * count, count)

    mlps = ExpertMlps(stack(2 * size, width), activation, stack(width, size))
    with triton_target(kernels.gpu, architecture) as compiled, taking(kernels, "Triton"):
        for tokens in token_counts:
            x = torch.zeros(tokens, width, dtype=kernels.dtype)
            routes = Routes(torch.zeros(tokens, 2, dtype=torch.int32), torch.zeros(tokens, 2))
            kernels.mix_experts(x, routes, mlps, x)
    return compiled


@pytest.mark.parametrize("architecture", SHARED_KIB)
def test_raw_kernels_compile_without_spills(architecture):
    assert raw_spills(experts_program(torch.bfloat16), architecture) == []


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_matmuls_compile_onto_the_tensor_cores_without_spills(architecture):
    decode = launch(architecture, [1])
    prefill = launch(architecture, [512], ClippedSwiglu(1.702, 7.0), biased=True)
    instruction = TENSOR_CORES[architecture]
    for kernels in decode, prefill:
        assert len(kernels) == 2
        for kernel in kernels:
            assert instruction in kernel.asm["ptx"] and "cp.async.cg" in kernel.asm["ptx"]
            assert not faults(kernel)
            if architecture == 80:  # The cards with the least shared memory take the same code.
                assert kernel.metadata.shared <= min(SHARED_KIB.values()) << 10


def test_only_the_three_tile_heights_make_triton_compile_again(monkeypatch):
    variants = set()
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda key, **_: variants.add(key) or True
    )
    launch(90, [1, 2, 5, 16, 33, 256, 999], dtype=torch.float16)
    assert len(variants) == 3 * 2  # up and down

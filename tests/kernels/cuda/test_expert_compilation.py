"""The experts' kernels compile for each supported generation of GPU, here, without one."""

import re
import subprocess

import pytest
import torch
import triton

from prefixserve.kernels.cuda.programs import experts_program
from prefixserve.kernels.experts import ClippedSwiglu, ExpertMlps, Routes
from support.emulator import emulated_kernels
from support.gpu_compilers import ARCHITECTURES, assembler_report, triton_target

SHARED_BYTES = 99 << 10  # the least of any supported card
TENSOR_CORES = {80: "mma.sync", 90: "wgmma.mma_async", 100: "tcgen05.mma"}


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
    with triton_target(kernels.gpu, architecture) as compiled:
        for tokens in token_counts:
            x = torch.zeros(tokens, width, dtype=kernels.dtype)
            routes = Routes(torch.zeros(tokens, 2, dtype=torch.int32), torch.zeros(tokens, 2))
            kernels.mix_experts(x, routes, mlps, x)
    return compiled


def spilled_bytes(kernel, folder):
    (folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", folder / "kernel.cubin"]
    return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_raw_kernels_compile_without_spills(architecture):
    source = experts_program(torch.bfloat16)
    report = assembler_report(source, architecture)
    found = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", report)
    assert found == [("0", "0")] * source.count("__global__")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_products_compile_onto_the_tensor_cores_without_spills(architecture, tmp_path):
    decode = launch(architecture, [1])
    prefill = launch(architecture, [512], ClippedSwiglu(1.702, 7.0), biased=True)
    instruction = TENSOR_CORES[architecture]
    for kernels in decode, prefill:
        assert len(kernels) == 2
        for kernel in kernels:
            assert instruction in kernel.asm["ptx"] and "cp.async.cg" in kernel.asm["ptx"]
            assert kernel.metadata.shared <= SHARED_BYTES and not spilled_bytes(kernel, tmp_path)


def test_only_the_three_tile_heights_make_triton_compile_again(monkeypatch):
    variants = set()
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda key, **_: variants.add(key) or True
    )
    launch(90, [1, 2, 5, 16, 33, 256, 999], dtype=torch.float16)
    assert len(variants) == 3 * 2  # up and down

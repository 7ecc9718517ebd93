"""Attention's largest shapes fit the registers and the shared memory of the smallest GPU."""

import re
import subprocess

import pytest
import torch
import triton

from prefixserve.kernels.interface import SCALE_BYTES, Heads, Pages
from support.emulator import emulated_kernels
from support.gpu_compilers import triton_target

SHARED_BYTES = 99 << 10
SHAPES = {
    "gemma 4": (Heads(16, 2, 512), torch.bfloat16, False),
    "deepseek, int8": (Heads(128, 1, 576, 512), torch.int8, False),
    "sinks, int8": (Heads(32, 8, 128), torch.int8, True),
}


def compiled_attention(heads, cache_dtype, sunk, tokens, architecture=80):
    kernels = emulated_kernels(torch.bfloat16, cache_dtype, processors=108)
    ints = torch.zeros(tokens + 1, dtype=torch.int32)
    pages = Pages(ints[:2], ints[:1], ints[:1], ints, ints[:tokens], 16, None)
    qkv = torch.empty(tokens, heads.width, dtype=kernels.dtype)
    values = heads.kv * (heads.cached + SCALE_BYTES * (cache_dtype == torch.int8))
    [cache] = kernels.allocate_cache(1, 1, 16, values)
    sinks = torch.zeros(heads.queries) if sunk else None
    with triton_target(kernels.gpu, architecture) as compiled:
        kernels.paged_attention(qkv, heads, 1.0, cache, pages, qkv, sinks)
    return compiled[0]


def spilled_bytes(kernel, folder):
    (folder / "kernel.ptx").write_text(ptx := kernel.asm["ptx"])
    target = re.search(r"\.target (\w+)", ptx)[1]
    command = [triton.knobs.nvidia.ptxas.path, "-v", f"-arch={target}", "kernel.ptx"]
    report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    return int(re.search(r"(\d+) bytes spill stores", report)[1])


@pytest.mark.parametrize("shape", SHAPES)
def test_prefill_compiles_without_spills(shape, tmp_path):
    kernel = compiled_attention(*SHAPES[shape], tokens=512)
    assert kernel.metadata.shared <= SHARED_BYTES and "mma.sync" in kernel.asm["ptx"]
    assert spilled_bytes(kernel, tmp_path) == 0

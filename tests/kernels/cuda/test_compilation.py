"""Every kernel compiles for each supported generation of GPU, here, without one."""

import re

import pytest
import torch
import triton

from prefixserve.kernels.cuda.programs import (
    gated_norm_program,
    layer_program,
    recurrent_program,
    sampling_program,
)
from prefixserve.kernels.interface import Heads, LoraBank, Pages, Reach
from prefixserve.kernels.recurrent import Recurrence
from support.emulator import emulated_kernels
from support.gpu_compilers import ARCHITECTURES, assembler_report, triton_target

LLAMA_8B = Heads(32, 8, 128)
PROGRAMS = {
    "sampling": sampling_program(),
    "bfloat16": layer_program(torch.bfloat16, 8),
    "float16": layer_program(torch.float16, 8),
    "float32": layer_program(torch.float32, 4),
    "unaligned": layer_program(torch.bfloat16, 1),
    "delta": recurrent_program(torch.bfloat16, Recurrence("delta", 16, 48, 128, 128, 4)),
    "mamba2": recurrent_program(torch.float16, Recurrence("mamba2", 8, 256, 256, 64, 4)),
    "gated_norm": gated_norm_program(torch.bfloat16),
}
# sm_86 and sm_89 run the code of sm_80 with less shared memory.
SHARED_BYTES = {80: 99 << 10, 90: 227 << 10, 100: 227 << 10}
TENSOR_CORES = {80: "mma.sync", 90: "wgmma.mma_async", 100: "tcgen05.mma"}


def launch_triton_kernels(kernels, heads, tokens, spans, window=None, offset=0):
    def ints(count):
        return torch.zeros(offset + count, dtype=torch.int32)[offset:]

    def floats(*shape):
        return torch.empty(shape, dtype=kernels.dtype)

    width = heads.queries * heads.size
    qkv, out = floats(tokens, width + 2 * heads.kv * heads.size), floats(tokens, width)
    pages = Pages(ints(spans + 1), ints(spans), ints(spans), ints(9), ints(tokens), 16, window)
    bank = LoraBank(floats(2, 64, width), floats(2, 64, width), ints(2))
    [cache] = kernels.allocate_cache(1, 1, 16, 2 * heads.kv * heads.size)
    kernels.paged_attention(qkv, heads, 1.0, cache, pages, out)
    kernels.segment_attention(qkv, heads, 1.0, pages.starts, out)
    kernels.add_lora(out, bank, ints(tokens), qkv[:, :width])


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("program", PROGRAMS)
def test_raw_kernels_compile_without_spills(program, architecture):
    source = PROGRAMS[program]
    report = assembler_report(source, architecture)
    found = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", report)
    assert found == [("0", "0")] * source.count("__global__")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_triton_kernels_compile_onto_the_tensor_cores(architecture):
    kernels = emulated_kernels(torch.bfloat16, processors=132)
    with triton_target(kernels.gpu, architecture) as compiled:
        launch_triton_kernels(kernels, LLAMA_8B, tokens=1, spans=1)
        launch_triton_kernels(kernels, LLAMA_8B, tokens=2048, spans=1)
    assert len({kernel.name for kernel in compiled}) == 5
    assert max(kernel.metadata.shared for kernel in compiled) <= SHARED_BYTES[architecture]
    decode, prefill = (kernel.asm["ptx"] for kernel in compiled if kernel.name == "attend_pages")
    assert "mma.sync" in decode and TENSOR_CORES[architecture] in prefill
    for ptx in (decode, prefill):
        assert "cp.async.cg" in ptx, "K and V are not loaded ahead, 16 bytes at a time"


def test_segment_attention_fits_the_least_shared_memory_with_a_bias_or_wide_heads():
    kernels, starts = emulated_kernels(torch.bfloat16), torch.zeros(2, dtype=torch.int32)
    with triton_target(kernels.gpu, 80) as compiled:
        for heads, bias in (Heads(12, 12, 64), torch.empty(12, 1023)), (Heads(3, 1, 256), None):
            qkv = torch.empty(512, heads.width, dtype=kernels.dtype)
            kernels.segment_attention(qkv, heads, 1.0, starts, qkv, Reach(256, 256, bias))
    assert len(compiled) == 2
    assert max(kernel.metadata.shared for kernel in compiled) <= SHARED_BYTES[80]


def test_no_batch_shape_makes_triton_compile_again(monkeypatch):
    variants = set()

    def note(fn, key, **_):
        variants.add((fn.name, key))
        return True  # and do not compile

    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", note)
    kernels = emulated_kernels(torch.float16, processors=132)
    with triton_target(kernels.gpu, 90):
        for offset, window in enumerate([None, 1, 4096, 1000]):
            for tokens, spans in [(1, 1), (5, 1), (16, 16), (33, 17), (256, 256), (999, 1)]:
                launch_triton_kernels(kernels, LLAMA_8B, tokens, spans, window, offset)
    assert sorted(name for name, _ in variants) == [
        *["attend_pages"] * 2,  # narrow and wide tiles
        *("attend_segments", "merge_splits", "project_down", "project_up"),
    ]

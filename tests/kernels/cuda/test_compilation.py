"""Every kernel compiles for each supported generation of GPU, here, without one."""

from itertools import product

import pytest
import torch
import triton

from prefixserve.kernels.cuda.programs import (
    gated_norm_program,
    layer_program,
    recurrent_program,
    sampling_program,
)
from prefixserve.kernels.interface import AttentionWindow, Heads
from prefixserve.kernels.recurrent import Recurrence
from support.emulator import emulated_kernels
from support.gpu_compilers import (
    ARCHITECTURES,
    SHARED_KIB,
    TENSOR_CORES,
    faults,
    raw_spills,
    triton_target,
)
from support.gpu_launches import LLAMA_8B, launch_adapters, launch_attention

PROGRAMS = {
    "sampling": sampling_program(),
    "bfloat16": layer_program(torch.bfloat16, 8),
    "float16": layer_program(torch.float16, 8),
    "float32": layer_program(torch.float32, 4),
    "unaligned": layer_program(torch.bfloat16, 1),
    "delta": recurrent_program(torch.bfloat16, Recurrence("delta", 16, 48, 128, 128, 4)),
    "mamba2": recurrent_program(torch.float16, Recurrence("mamba2", 8, 256, 256, 64, 4)),
    "convolution": recurrent_program(torch.bfloat16, Recurrence.convolution(2048, 3)),
    "gated_norm": gated_norm_program(torch.bfloat16),
}


def launch_triton_kernels(kernels, tokens, num_seqs, window=None, offset=0):
    launch_attention(kernels, LLAMA_8B, tokens, num_seqs, window, offset=offset)
    launch_adapters(kernels, tokens, (4096, 1024, 1024)[offset % 3 :], offset)
    qkv = torch.empty(tokens, LLAMA_8B.width, dtype=kernels.dtype)
    starts = torch.zeros(offset + num_seqs + 1, dtype=torch.int32)[offset:]
    kernels.segment_attention(qkv, LLAMA_8B, 1.0, starts, qkv)


@pytest.mark.parametrize(
    ("program", "architecture"),
    [*product(PROGRAMS, [*ARCHITECTURES, 89]), *product(["sampling", "bfloat16"], [86, 120])],
)
def test_raw_kernels_compile_without_spills(program, architecture):
    assert raw_spills(PROGRAMS[program], architecture) == []


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_triton_kernels_load_ahead_and_use_the_tensor_cores(architecture):
    kernels = emulated_kernels(torch.bfloat16, processors=132)
    kernels.gpu.capability = divmod(architecture, 10)
    only = "" if architecture == 90 else "attend_pages"
    with triton_target(kernels.gpu, architecture, only) as compiled:
        launch_triton_kernels(kernels, tokens=2048, num_seqs=2)
    assert len({kernel.name for kernel in compiled}) == (1 if only else 6)
    for kernel in compiled:
        is_tallest = (architecture, kernel.name, kernel.metadata.num_warps) == (
            90,
            "attend_pages",
            8,
        )
        spill_bytes = 24 if is_tallest else 8 * (kernel.name == "project_up")
        assert not faults(kernel, spill_bytes), kernel.name
    prefill, decode = (kernel.asm["ptx"] for kernel in compiled if kernel.name == "attend_pages")
    assert "mma.sync" in decode and TENSOR_CORES[architecture] in prefill
    for ptx in (decode, prefill):
        assert "cp.async.cg" in ptx, "K and V are not loaded 16 bytes at a time"


def test_segment_attention_fits_the_least_shared_memory_with_a_bias_or_wide_heads():
    kernels, starts = emulated_kernels(torch.bfloat16), torch.zeros(2, dtype=torch.int32)
    with triton_target(kernels.gpu, 80) as compiled:
        for heads, bias in (Heads(12, 12, 64), torch.empty(12, 1023)), (Heads(3, 1, 256), None):
            qkv = torch.empty(512, heads.width, dtype=kernels.dtype)
            kernels.segment_attention(qkv, heads, 1.0, starts, qkv, AttentionWindow(256, 256, bias))
    assert len(compiled) == 2
    assert max(kernel.metadata.shared for kernel in compiled) <= min(SHARED_KIB.values()) << 10


def test_no_batch_shape_makes_triton_compile_again(monkeypatch):
    variants = set()

    def note(fn, key, **_):
        variants.add((fn.name, key))
        return True  # and do not compile

    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", note)
    kernels = emulated_kernels(torch.float16, processors=132)
    with triton_target(kernels.gpu, 121):  # for which no other test has compiled them
        for offset, window in enumerate([None, 1, 4096, 1000]):
            for tokens, num_seqs in [
                (1, 1),
                (5, 1),
                (16, 16),
                (33, 17),
                (256, 256),
                (999, 1),
                (999, 9),
            ]:
                launch_triton_kernels(kernels, tokens, num_seqs, window, offset)
    assert sorted(name for name, _ in variants) == [
        *["attend_pages"] * 4,  # for few and many decoding sequences, and short and long prefills
        *("attend_segments", "merge_pieces", "merge_pieces", "plan_pieces"),
        *("project_down", "project_up"),
    ]

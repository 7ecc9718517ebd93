"""A row's bits depend on nothing but the row, for each weight type and instruction set."""

import platform
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from prefixserve.kernels.cpu.backend import CpuKernels
from prefixserve.kernels.cpu.build import compiler
from prefixserve.kernels.interface import HeadNorms, Heads, LoraBank
from support.backends import assert_close
from support.paged import PagedSequences, random_qkv
from support.sampling import Row, verify

BUILDS = [("bfloat16", "native"), ("float16", "native"), ("float32", "native")]
if platform.machine() == "x86_64":
    BUILDS += [("bfloat16", "x86-64")]
    if Path("/proc/cpuinfo").exists() and "avx2" in Path("/proc/cpuinfo").read_text():
        BUILDS += [("bfloat16", "haswell -DAS_ON_ZEN3")]


@pytest.fixture(scope="module", params=BUILDS, ids="-".join)
def pair(request):
    """The same build on one thread, and on more threads than most test machines have cores."""
    dtype, target = request.param
    with pytest.MonkeyPatch.context() as patch:
        if target != "native":
            patch.setenv("CXX", f"{compiler()[0]} -march={target}")
        return tuple(CpuKernels(getattr(torch, dtype), threads) for threads in (1, 5))


def feed_forward(kernels, tokens, slots, weight_dtype):
    """Every row-wise operation in turn, at widths that fill no vector."""
    generator, rows = torch.Generator().manual_seed(1), len(tokens)

    def weights(*shape):
        return (torch.randn(*shape, generator=generator) / 8).to(weight_dtype).float()

    x, residual, wide = torch.empty(rows, 77), torch.ones(rows, 77), torch.empty(rows, 2 * 83)
    gate, up = wide.chunk(2, 1)
    sides = (weights(3, 7, width).to(kernels.weight_dtype) for width in (77, 2 * 83))
    kernels.embed(tokens, kernels.pack(weights(99, 77)), 3.0, x)
    kernels.rms_norm(x, weights(77) + 1, 1e-5, x, residual)
    kernels.linear(x, kernels.pack(weights(2 * 83, 77), weights(2 * 83)), wide)
    kernels.add_lora(x, LoraBank(*sides, torch.full((3,), 7, dtype=torch.int32)), slots, wide)
    for kind in ("silu", "gelu", "gelu_tanh"):
        kernels.activate(gate, kind, gate, up)
    kernels.linear(gate, kernels.pack(weights(77, 83)), x)
    kernels.layer_norm(x, weights(77), weights(77), 1e-5, x, residual)
    return x


def test_rows_have_the_same_bits_in_any_batch_on_any_threads(pair, reference):
    single, many = pair
    tokens, slots = torch.randint(99, (1300,)).int(), torch.randint(-1, 3, (1300,)).int()
    whole = feed_forward(many, tokens, slots, many.weight_dtype)
    assert_close(whole, feed_forward(reference, tokens, slots, many.weight_dtype))
    for count in range(1, 15):
        rows = torch.randperm(len(tokens))[:count]
        part = feed_forward(single, tokens[rows], slots[rows], many.weight_dtype)
        assert torch.equal(part, whole[rows])


@pytest.mark.parametrize(
    ("heads", "window"),
    [(Heads(9, 3, 64), None), (Heads(2, 2, 16), 70), (Heads(7, 1, 80), 5), (Heads(4, 2, 6), None)],
    ids=str,
)
def test_attention_has_the_same_bits_for_any_chunking_and_block_size(
    pair, reference, heads, window
):
    single, many = pair
    rows, other = random_qkv(300, heads), random_qkv(300, heads)
    options = {"window": window, "norms": HeadNorms(*torch.rand(2, heads.size) + 0.5, 1e-6)}
    whole = PagedSequences(many, heads, [rows], 256, **options).feed([300])
    expected = PagedSequences(reference, heads, [rows], **options).feed([300])
    assert_close(whole, expected, many.cache_dtype)

    paged, rng = PagedSequences(single, heads, [other, rows], **options), random.Random(0)
    while (done := paged.fed[1]) < 300:
        count = min(rng.choice([1, 1, 1, 2, 5, 17, 40]), 300 - done)
        beside = rng.randint(0, count)
        assert torch.equal(paged.feed([beside, count])[beside:], whole[done : done + count])


def test_a_segment_has_the_same_bits_alone_or_packed(pair, reference):
    heads, starts = Heads(3, 3, 26), torch.tensor([0, 9, 140, 141, 210], dtype=torch.int32)
    qkv, (packed, alone, expected) = random_qkv(210, heads), torch.empty(3, 210, 78)
    pair[1].segment_attention(qkv, heads, 0.2, starts, packed)
    reference.segment_attention(qkv, heads, 0.2, starts, expected)
    for segment in range(4):
        pair[0].segment_attention(qkv, heads, 0.2, starts[segment : segment + 2], alone)
    assert_close(packed, expected)
    assert torch.equal(packed, alone)


def test_the_cache_rounds_to_nearest_and_saturates(pair):
    kernels, heads = pair[0], Heads(1, 1, 64)
    qkv = random_qkv(1, heads)
    values = qkv[0, 128:].mul_(2.0 ** torch.linspace(-26, 20, 64))
    limit = torch.finfo(kernels.cache_dtype).max
    expected = values.clamp(-limit, limit).to(kernels.cache_dtype).float()
    assert torch.equal(PagedSequences(kernels, heads, [qkv]).feed([1])[0], expected)


def test_each_build_samples_like_the_reference(pair, reference):
    allowed = [random.Random(0).sample(range(1001), 600)]
    rows = [
        Row(torch.randn(1, 1001) * 2, key=key, temperature=0.9, top_p=0.8, top_k=key % 2 * 40)
        for key in range(20)
    ] + [Row(torch.randn(1, 1001), allowed=allowed) for _ in range(5)]
    assert verify(pair[1], rows) == verify(reference, rows)


def test_python_threads_can_share_a_back_end():
    kernels, x = CpuKernels(torch.bfloat16, 3), torch.randn(3, 64)
    matrix, expected = kernels.pack(torch.randn(700, 64)), torch.empty(3, 700)
    kernels.linear(x, matrix, expected)

    def repeat(_):
        outs = torch.zeros(300, 3, 700)
        kernels.record(lambda: [kernels.linear(x, matrix, out) for out in outs])()
        return (outs == expected).all()

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(repeat, range(8)))

"""`cpu_products: bfloat16` rounds the inputs of matmuls, those of attention included."""

import platform
import random

import pytest
import torch

from prefixserve.kernels.choice import load_kernels
from prefixserve.kernels.cpu.backend import CpuKernels
from prefixserve.kernels.cpu.build import compiler
from prefixserve.kernels.interface import EVERYWHERE, AttentionWindow, Heads
from support.backends import assert_close
from support.paged import PagedSequences, random_qkv


@pytest.fixture(scope="module")
def pair():
    kernels = tuple(CpuKernels(torch.bfloat16, threads, round_inputs=True) for threads in (1, 5))
    if not kernels[0].rounds_inputs:
        pytest.skip("this CPU lacks AVX512-BF16")
    return kernels


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (83, 77), (192, 64), (70, 1537)])
def test_a_matmul_is_that_of_rounded_inputs_in_any_batch(pair, outputs, inputs):
    single, many = pair
    weight, bias = torch.randn(outputs, inputs).bfloat16(), torch.randn(outputs)
    x = torch.randn(900, inputs + 3)
    x[:, inputs:] = torch.nan  # must not be read as the partner of an odd last input
    x, whole, matrix = x[:, :inputs], torch.empty(900, outputs), many.pack(weight, bias)
    many.linear(x, matrix, whole)
    assert_close(whole, x.bfloat16().double() @ weight.double().T + bias)
    for count in range(1, 15):
        rows, part = torch.randperm(len(x))[:count], torch.empty(count, outputs)
        single.linear(x[rows], matrix, part)
        assert torch.equal(part, whole[rows])


def test_embeddings_are_read_back_exactly(pair):
    table, tokens = torch.randn(99, 77).bfloat16(), torch.randperm(99).int()
    out = torch.empty(99, 77)
    pair[0].embed(tokens, pair[0].pack(table), 1.0, out)
    assert torch.equal(out, table[tokens].float())


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 target")
def test_a_cpu_without_the_instruction_warns_and_keeps_float32(monkeypatch, caplog):
    monkeypatch.setenv("CXX", f"{compiler()[0]} -march=x86-64")
    kernels = load_kernels("cpu", torch.bfloat16, torch.get_num_threads(), "bfloat16")
    assert "AVX512-BF16" in caplog.text
    x, out = torch.randn(3, 40), torch.empty(3, 40)
    kernels.linear(x, kernels.pack(torch.eye(40)), out)
    assert torch.equal(out, x)


def rounded(x):
    return x.bfloat16().float()


@pytest.mark.parametrize(
    ("heads", "window"),
    [(Heads(9, 3, 64), None), (Heads(2, 2, 16), 70), (Heads(7, 1, 80), 5), (Heads(4, 2, 6), None)],
    ids=str,
)
def test_attention_has_the_same_bits_whether_prefilled_or_decoded(pair, reference, heads, window):
    """The cache starts full of NaN, and a hidden value can share a pair with a visible one."""
    single, many = pair
    assert many.cache_dtype == torch.bfloat16
    rows, other = random_qkv(300, heads), random_qkv(300, heads)
    rows[:, : heads.queries * heads.size] *= 1.5  # so that the softmax's peak has to move
    whole = PagedSequences(many, heads, [rows], 256, window).feed([300])
    expected = PagedSequences(reference, heads, [rows], window=window).feed([300])
    assert (whole - expected).norm() < 0.006 * expected.norm()

    paged, rng = PagedSequences(single, heads, [other, rows], window=window), random.Random(0)
    while (done := paged.fed[1]) < 300:
        count = min(rng.choice([1, 1, 1, 2, 5, 17, 40]), 300 - done)
        beside = rng.randint(0, count)
        assert torch.equal(paged.feed([beside, count])[beside:], whole[done : done + count])


def test_scores_far_apart_give_the_value_of_the_highest(pair):
    heads, starts = Heads(1, 1, 32), torch.tensor([0, 200], dtype=torch.int32)
    qkv, out = rounded(random_qkv(200, heads)), torch.empty(200, 32)
    qkv[:, :64] = 0
    qkv[:, 0], qkv[:, 32] = 2.0**30, torch.arange(200.0).roll(-30)
    pair[0].segment_attention(qkv, heads, 1.0, starts, out)
    assert torch.equal(out, qkv[169, 64:].expand(200, -1))


@pytest.mark.parametrize("size", [26, 27, 64])
@pytest.mark.parametrize("window", [EVERYWHERE, AttentionWindow(7, 4)], ids=["whole", "window"])
def test_a_segment_has_the_same_bits_alone_or_packed(pair, reference, size, window):
    heads, starts = Heads(3, 3, size), torch.tensor([0, 9, 140, 141, 210], dtype=torch.int32)
    qkv, (packed, alone, expected) = random_qkv(210, heads), torch.empty(3, 210, 3 * size)
    pair[1].segment_attention(qkv, heads, 0.2, starts, packed, window)
    reference.segment_attention(qkv, heads, 0.2, starts, expected, window)
    for segment in range(4):
        pair[0].segment_attention(qkv, heads, 0.2, starts[segment : segment + 2], alone, window)
    assert (packed - expected).norm() < 0.006 * expected.norm()
    assert torch.equal(packed, alone)

"""`cpu_products: bfloat16` rounds a matmul's inputs, and changes nothing else."""

import platform

import pytest
import torch

from prefixserve.kernels.choice import load_kernels
from prefixserve.kernels.cpu.backend import CpuKernels
from prefixserve.kernels.cpu.build import compiler
from support.backends import assert_close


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

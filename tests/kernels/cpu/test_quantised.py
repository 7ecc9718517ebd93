"""Quantised matmuls, for each layout and instruction set."""

import platform
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from prefixserve.kernels.cpu.backend import CpuKernels
from prefixserve.kernels.cpu.build import compiler
from prefixserve.kernels.experts import ExpertMlps, Routes
from prefixserve.kernels.quantised import (
    E4M3,
    INT8,
    Codes,
    Factor,
    Quantised,
    concatenate,
    counting,
)
from prefixserve.workers.models.loading.gguf.blocks import decode
from support.gguf_files import encode
from support.quantised import SHAPES, random_quantised

TARGETS = ["native"]
if platform.machine() == "x86_64":
    TARGETS += ["x86-64"]
    if Path("/proc/cpuinfo").exists() and "avx2" in Path("/proc/cpuinfo").read_text():
        TARGETS += ["haswell -DAS_ON_ZEN3"]


@pytest.fixture(scope="module", params=TARGETS)
def pair(request):
    """The same build on one thread and on three."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param != "native":
            patch.setenv("CXX", f"{compiler()[0]} -march={request.param}")
        return tuple(CpuKernels(torch.bfloat16, threads) for threads in (1, 3))


def matmul(kernels, x, matrix):
    out = torch.full((len(x), matrix.outputs + 1), 7.0)
    kernels.linear(x, matrix, out[:, :-1])
    assert (out[:, -1] == 7).all()
    return out[:, :-1]


def whole_numbers(rows, inputs, order=None):
    """Inputs that rounding to int8 leaves alone, with another scale for each 32."""
    x = torch.randint(-127, 128, (rows, inputs)).float()
    x[:, ::16] = 127
    x[:, 1::2] = x[:, 1::2].copysign(-x[:, ::2])  # no pair's sum exceeds the largest
    x *= 2.0 ** torch.randint(-9, -3, (rows, inputs)).repeat_interleave(32, 1)[:, :inputs]
    return x if order is None else x[:, order.argsort()]


def assert_near(actual, expected, share=1e-5):
    torch.testing.assert_close(actual, expected, rtol=0, atol=share * expected.abs().max())


def mixed(inputs):
    """Parts that end inside panels, one of them not quantised."""
    shapes = {"q4_k": 70, "q6_k": 3, "gptq": 64, "fp8": 9, "q4_0": 130, "q8_0": 20, "q5_0": 5}
    parts = [random_quantised(shape, outputs, inputs) for shape, outputs in shapes.items()]
    return concatenate([*parts[:2], torch.randn(75, inputs).bfloat16(), *parts[2:]])


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("inputs", [40, 608])
def test_a_matmul_loses_only_the_rounding_of_its_inputs(pair, shape, inputs):
    weight, bias = random_quantised(shape, 75, inputs), torch.randn(75)
    matrix, exact = pair[0].pack(weight, bias), weight.dequantised()
    x = whole_numbers(13, inputs, weight.parts[0].sample.order)
    assert_near(matmul(pair[0], x, matrix), F.linear(x, exact, bias))
    x = torch.randn(13, inputs)
    assert_near(matmul(pair[0], x, matrix), F.linear(x, exact, bias), 0.02)


@pytest.mark.parametrize("table", [counting(4), counting(5, 16), counting(6, 32), INT8])
def test_the_largest_codes_and_inputs_overflow_nothing(pair, table):
    codes = torch.tensor([table.index(min(table)), table.index(max(table))], dtype=torch.uint8)
    weight = Quantised.of(
        lambda rows: Codes(
            codes[rows, None].expand(-1, 64), table, (Factor(rows[:, None] + 1.0, 64),)
        ),
        *(2, 64),
    )
    x = torch.tensor([[127.0], [-127.0]]).expand(-1, 64).contiguous()
    # With 8-bit codes and no dot product of four bytes, these round up from 63.5.
    share = 0.008 if table == INT8 else 1e-5
    assert_near(matmul(pair[0], x, pair[0].pack(weight)), x @ weight.dequantised().T, share)


def test_rows_have_the_same_bits_in_any_batch_on_any_threads(pair):
    single, many = pair
    weight, x = mixed(288), torch.randn(400, 288)
    bias = torch.randn(len(weight))
    whole, matrix = matmul(many, x, many.pack(weight, bias)), single.pack(weight, bias)
    for first, end in [(0, 73), (73, 148), (148, 212), (212, 221), (221, 376)]:
        expected = F.linear(x, weight[first:end].dequantised(), bias[first:end])
        assert_near(whole[:, first:end], expected, 0.02)
    for count in range(1, 15):
        rows = torch.randperm(len(x))[:count]
        assert torch.equal(matmul(single, x[rows], matrix), whole[rows])


@pytest.mark.parametrize("outputs", [200, 300, 1700])
def test_a_lone_row_takes_several_streams_and_keeps_its_bits(pair, outputs):
    parts = [random_quantised(shape, outputs + 7 * at, 288) for at, shape in enumerate(SHAPES)]
    plain, x = torch.randn(outputs, 288).bfloat16(), torch.randn(2, 288)
    for weight in (plain, parts[0], concatenate([*parts[:3], plain, *parts[3:]])):
        matrix = pair[0].pack(weight, torch.randn(len(weight)))
        for kernels in pair:
            assert torch.equal(matmul(kernels, x[:1], matrix), matmul(kernels, x, matrix)[:1])


def test_quantised_experts_have_the_same_bits_in_any_batch(pair, reference):
    ups = [concatenate([random_quantised(s, 96, 64) for s in ("q4_k", "q5_0")]) for _ in range(5)]
    downs = [random_quantised("q6_k", 64, 96) for _ in ups]
    x, weights = torch.randn(50, 64), torch.rand(50, 2)
    experts = torch.rand(50, 5).topk(2).indices.sort().values.int()

    def mix(kernels, rows):
        up, down = (kernels.stack(map(kernels.pack, side), 5) for side in (ups, downs))
        out, routes = torch.empty_like(x[rows]), Routes(experts[rows], weights[rows])
        kernels.mix_experts(x[rows], routes, ExpertMlps(up, "silu", down), out)
        return out

    whole = mix(pair[1], slice(None))
    assert_near(whole, mix(reference, slice(None)), 0.03)
    for rows in (slice(0, 1), slice(7, 20)):
        assert torch.equal(mix(pair[0], rows), whole[rows])


def test_a_quantised_table_embeds_its_rows(pair):
    weight = concatenate([mixed(288), *(random_quantised(shape, 5, 288) for shape in SHAPES)])
    tokens, out = torch.arange(len(weight)).int(), torch.empty(len(weight), 288)
    pair[1].embed(tokens, pair[1].pack(weight), 2.0, out)
    expected = 2 * weight.dequantised()
    assert ((out - expected).abs() <= 1e-6 * expected.abs().amax(1, keepdim=True)).all()


def test_zeros_give_zeros_and_nan_spoils_only_its_row(pair):
    weight, x = mixed(64), torch.randn(3, 64)
    x[0], x[1, 5] = 0, torch.nan
    out = matmul(pair[0], x, pair[0].pack(weight))
    assert not out[0].any() and out[1].isnan().all() and out[2].isfinite().all()


@pytest.mark.parametrize(("shape", "bits"), [("q4_0", 4.5), ("q4_k", 4.625), ("q6_k", 6.5625)])
def test_codes_and_scales_stay_packed(pair, shape, bits):
    matrix = pair[0].pack(random_quantised(shape, 256, 512))
    assert matrix.data.nbytes == pytest.approx(256 * 512 * bits / 8, rel=0.01)


def test_a_format_that_fits_no_layout_is_named(pair):
    codes = Codes(torch.zeros(1, 32, dtype=torch.uint8), INT8, (Factor(torch.ones(1, 4), 8),))
    with pytest.raises(ValueError, match="a scale for each 8 inputs"):
        pair[0].pack(Quantised.of(lambda rows: codes, 1, 32))


def test_fp8_with_zero_points_is_refused(pair):
    ones = (Factor(torch.ones(1, 1), 32),)
    codes = Codes(torch.zeros(1, 32, dtype=torch.uint8), E4M3, ones, ones)
    with pytest.raises(ValueError, match="FP8 weights with zero points"):
        pair[0].pack(Quantised.of(lambda rows: codes, 1, 32))


@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K", "IQ2_XXS", "IQ2_S", "IQ3_S"])
def test_gguf_types_with_small_scales_are_exact_and_keep_their_bits_in_any_batch(pair, kind):
    """Their scales are multiplied into the codes, or packed two to a byte."""
    stored_as = gguf.GGMLQuantizationType[kind]
    blocks = encode(np.random.default_rng(0).normal(size=(900, 512)).astype(np.float32), stored_as)
    weight = Quantised.of(lambda rows: decode(kind, torch.from_numpy(blocks)[rows]), 900, 512)
    matrix, x = pair[0].pack(weight), whole_numbers(40, 512)
    whole = matmul(pair[1], x, matrix)
    assert_near(whole, x @ torch.from_numpy(gguf.dequantize(blocks, stored_as)).T)
    x = torch.randn(40, 512)
    whole = matmul(pair[1], x, matrix)
    for count in (1, 2, 6, 7, 13):
        assert torch.equal(matmul(pair[0], x[:count], matrix), whole[:count])

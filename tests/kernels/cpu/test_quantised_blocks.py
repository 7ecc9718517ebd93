"""Beside bfloat16 matmuls, Q4_K and Q6_K are rounded to one scale for each 128 inputs."""

import pytest
import torch

from prefixserve.kernels.cpu.backend import CpuKernels
from prefixserve.kernels.quantised import Codes, Factor, Quantised, concatenate, counting
from support.quantised import SHAPES, random_quantised

ROUNDED = ["q4_k", "q6_k"]


@pytest.fixture(scope="module")
def pair():
    kernels = tuple(CpuKernels(torch.bfloat16, threads, round_inputs=True) for threads in (1, 3))
    if not kernels[0].rounds_inputs:
        pytest.skip("this CPU lacks AVX512-BF16")
    return kernels


def matmul(kernels, x, matrix):
    out = torch.empty(len(x), matrix.outputs)
    kernels.linear(x, matrix, out)
    return out


def multiplied_weights(kernels, weight):
    """The weights as a matmul sees them. Rounding leaves a row with one nonzero input alone."""
    return matmul(kernels, torch.eye(weight.inputs), kernels.pack(weight)).T


def as_q4_k(floats):
    """Quantise each 32 weights between their extremes, with 6-bit scales and minimums."""
    runs = floats.unflatten(1, (-1, 8, 32))
    least = runs.amin(3)
    factors = []
    for values in ((runs.amax(3) - least) / 15, -least):
        coarse = (values.amax(2, keepdim=True) / 63).half()
        fine = (values / coarse).round().clamp(0, 63).char()
        factors.append((fine, coarse))
    step, offset = ((fine * coarse.float())[..., None] for fine, coarse in factors)
    codes = ((runs + offset) / step).round().clamp(0, 15).byte().flatten(1)

    def read(rows):
        products = [
            (Factor(fine[rows].flatten(1), 32), Factor(coarse[rows].flatten(1), 256))
            for fine, coarse in factors
        ]
        return Codes(codes[rows], counting(4), *products)

    return Quantised.of(read, *floats.shape)


@pytest.mark.parametrize("size", [1e-3, 0.03, 50])
def test_rounding_adds_little_to_the_error_of_q4_k_itself(pair, size):
    floats = torch.randn(128, 512) * size
    weight = as_q4_k(floats)
    in_file = (weight.dequantised() - floats).square().mean()
    assert (multiplied_weights(pair[0], weight) - floats).square().mean() < 1.05 * in_file


@pytest.mark.parametrize("inputs", [160, 2336])
def test_q8_0_has_the_bits_that_it_has_without_bfloat16_matmuls(pair, inputs):
    weight, plain = random_quantised("q8_0", 75, inputs), CpuKernels(torch.bfloat16, 1)
    ours, theirs = pair[0].pack(weight), plain.pack(weight)
    for rows in (1, 5, 16, 50):
        x = torch.randn(rows, inputs)
        assert torch.equal(matmul(pair[0], x, ours), matmul(plain, x, theirs))


def test_each_q6_k_code_and_scale_go_to_the_nearest_step(pair):
    codes = torch.arange(256).remainder(64).byte().expand(256, -1)
    fine, coarse = torch.arange(-128, 128).char()[:, None].expand(-1, 16), torch.ones(256, 1).half()
    weight = Quantised.of(
        lambda rows: Codes(
            codes[rows], counting(6, 32), (Factor(fine[rows], 16), Factor(coarse[rows], 256))
        ),
        *(256, 256),
    )
    assert (multiplied_weights(pair[0], weight) - weight.dequantised()).abs().max() <= 16.01


@pytest.mark.parametrize("inputs", [384, 512])
def test_q4_k_with_scales_of_any_sign_and_size_stays_near_and_embeds_alike(pair, inputs):
    weight, embedded = random_quantised("q4_k", 75, inputs), torch.empty(75, inputs)
    exact, ours = weight.dequantised(), multiplied_weights(pair[0], weight)
    peaks = exact.abs().unflatten(1, (-1, 128)).amax(2).repeat_interleave(128, 1)
    assert ((ours - exact).abs() <= 0.1 * peaks).all()
    pair[0].embed(torch.arange(75).int(), pair[0].pack(weight), 1.0, embedded)
    torch.testing.assert_close(embedded, ours)


@pytest.mark.parametrize("shape", ROUNDED)
def test_a_matmul_is_that_of_rounded_inputs_and_weights(pair, shape):
    weight, bias, x = random_quantised(shape, 75, 2176), torch.randn(75), torch.randn(40, 17, 128)
    steps = x.abs().amax(2, keepdim=True) / 127
    rounded = ((x / steps).round() * steps).flatten(1)
    expected = rounded @ multiplied_weights(pair[0], weight).T + bias
    actual = matmul(pair[0], x.flatten(1), pair[0].pack(weight, bias))
    assert (actual - expected).norm() < 1e-4 * expected.norm()


def test_rows_have_the_same_bits_in_any_batch_on_any_threads(pair):
    """The rows end in half a chunk, after more than one of the sections that tiles share."""
    parts = [random_quantised(shape, 70, 2432) for shape in (*ROUNDED, "q8_0", "q4_0", "q4_k")]
    bias = torch.randn(350)
    matrix, x = pair[0].pack(concatenate(parts), bias), torch.randn(400, 2432)
    x[0], x[1, 5] = 0, torch.nan
    whole = matmul(pair[1], x, matrix)
    assert torch.equal(whole[0], bias) and whole[1].isnan().all()
    for count in (*range(1, 15), 64):
        rows = torch.randperm(len(x) - 2)[:count] + 2
        assert torch.equal(matmul(pair[0], x[rows], matrix), whole[rows])


def test_other_types_keep_their_weights_exactly(pair):
    for shape in (shape for shape in SHAPES if shape not in ROUNDED):
        weight = random_quantised(shape, 20, 256)
        exact = weight.dequantised()
        atol = 1e-5 * exact.abs().max()
        torch.testing.assert_close(multiplied_weights(pair[0], weight), exact, rtol=0, atol=atol)

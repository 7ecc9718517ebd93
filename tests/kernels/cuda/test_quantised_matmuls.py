"""Matmuls that expand their weights, against the same weights expanded by torch."""

import pytest
import torch
import torch.nn.functional as F

from prefixserve.kernels.cuda.matmul.layouts import pack, unpacked
from prefixserve.kernels.experts import ClippedSwiglu, ExpertMlps, Routes
from prefixserve.kernels.quantised import E4M3, Codes, Factor, Quantised, concatenate
from support.backends import CUDA, ON_GPU, assert_close, backend
from support.gpu_ways import taking
from support.quantised import SHAPES, random_quantised


@pytest.fixture(params=["bfloat16", "float16"] if ON_GPU else ["float16"])
def kernels(request):
    return backend(f"{CUDA}-{request.param}")


def matmul(kernels, x, matrix, dtype=None):
    out = torch.full((len(x), matrix.outputs + 1), 7, dtype=dtype or x.dtype, device=kernels.device)
    kernels.linear(x.to(kernels.device), matrix, out[:, :-1])
    assert (out[:, -1] == 7).all()
    return out[:, :-1]


def mixed(inputs):
    """The two of gptq have different orders, and one part is not quantised."""
    shapes = [("q4_k", 9), ("q4_k", 12), ("gptq", 3), ("gptq", 5), ("fp8", 4)]
    parts = [random_quantised(shape, outputs, inputs) for shape, outputs in shapes]
    return concatenate([*parts[:3], torch.randn(7, inputs).half() / 8, *parts[3:]])


@pytest.mark.parametrize("shape", SHAPES)
def test_each_format_gives_the_matmul_of_its_weights(kernels, shape):
    weight, bias = random_quantised(shape, 21, 288), torch.randn(21).to(kernels.dtype)
    x = torch.randn(3, 288).to(kernels.dtype)
    with taking(kernels, "Triton"):
        out = matmul(kernels, x, kernels.pack(weight, bias), torch.float32)
    assert_close(out, F.linear(x.float(), weight.dequantised(), bias.float()), x.dtype)


# Each emulated case builds a program, so those are only enough to take every branch of the kernel.
FEW_ROWS = [
    ("q5_1", "float16", 1, 4352),
    ("q2_k", "bfloat16", 3, 288),
    ("iq4_xs", "bfloat16", 17, 256),
    ("nvfp4", "bfloat16", 2, 288),
    ("gptq", "float16", 7, 1152),
    ("fp8", "bfloat16", 2, 328),
]
if ON_GPU:
    FEW_ROWS += [(shape, dtype, 2, 4448) for shape in SHAPES for dtype in ("bfloat16", "float16")]


@pytest.mark.parametrize(("shape", "dtype", "rows", "inputs"), FEW_ROWS)
def test_so_does_the_kernel_for_a_few_rows(shape, dtype, rows, inputs):
    kernels = backend(f"{CUDA}-{dtype}")
    weight, bias = random_quantised(shape, 37, inputs), torch.randn(37).to(kernels.dtype)
    x = torch.randn(rows, inputs).to(kernels.dtype)
    with taking(kernels, "few rows"):
        out = matmul(kernels, x, kernels.pack(weight, bias), torch.float32 if rows == 2 else None)
    assert_close(out, F.linear(x.float(), weight.dequantised(), bias.float()), x.dtype)


@pytest.mark.parametrize("shape", SHAPES)
def test_packed_rows_read_back_as_they_were(shape):
    weight, rows = random_quantised(shape, 21, 288), torch.tensor([20, 3, 16])
    matrix, order = pack(weight, None, torch.half, "cpu"), weight.parts[0].sample.order
    expected = weight.dequantised()[rows][:, slice(None) if order is None else order]
    assert torch.equal(unpacked(matrix.data, matrix.blocks[0], 288, rows), expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_parts_of_different_formats_share_a_matrix(dtype):
    kernels, weight, bias = backend(f"{CUDA}-{dtype}"), mixed(64), torch.randn(40)
    x, matrix = torch.randn(2, 64).to(kernels.dtype), kernels.pack(weight, bias)
    assert len(matrix.blocks) == 5
    with taking(kernels, "Triton"):
        out = matmul(kernels, x, matrix)
    assert_close(out, F.linear(x.float(), weight.dequantised(), bias))


@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"), [(2, 5, 1120), (70, 70, 40), (140, 130, 40)]
)
def test_segments_and_every_tiling_cover_the_matrix(kernels, rows, outputs, inputs):
    weight, bias = random_quantised("q5_1", outputs, inputs), torch.randn(outputs)
    x = torch.randn(rows, inputs).to(kernels.dtype)
    with taking(kernels, "Triton"):
        out = matmul(kernels, x, kernels.pack(weight, bias))
    assert_close(out, F.linear(x.float(), weight.dequantised(), bias))


def test_every_code_of_fp8_and_the_extreme_powers_of_two_are_exact():
    kernels = backend(f"{CUDA}-float32")
    codes, powers = torch.arange(256).byte(), torch.tensor([[20], [127], [240]]).byte()
    scales = powers.view(torch.float8_e8m0fnu)
    weight = Quantised.of(
        lambda rows: Codes(codes.expand(len(rows), -1), E4M3, (Factor(scales[rows], 256),)), 3, 256
    )
    out = torch.empty(3, 256, device=kernels.device)
    kernels.embed(torch.arange(3).int().to(kernels.device), kernels.pack(weight), 1.0, out)
    assert torch.equal(out.cpu(), weight.dequantised())


def test_a_quantised_table_embeds_its_rows(kernels):
    weight, tokens = mixed(160), torch.randperm(40)[:20]
    out = torch.empty(20, 160, dtype=kernels.dtype, device=kernels.device)
    kernels.embed(tokens.int().to(kernels.device), kernels.pack(weight), 2.0, out)
    assert_close(out, 2 * weight.dequantised()[tokens])


@pytest.mark.parametrize(
    ("gate", "up", "down", "activation"),
    [("mxfp4", "mxfp4", "mxfp4", ClippedSwiglu(1.702, 0.5)), ("q4_0", "gptq", "gptq", "silu")],
)
def test_quantised_experts_match_the_reference(kernels, reference, gate, up, down, activation):
    ups = [concatenate([random_quantised(s, 40, 64) for s in (gate, up)]) for _ in range(3)]
    downs, biases = [random_quantised(down, 64, 40) for _ in ups], torch.randn(3, 80)
    x, weights = torch.randn(3, 64).to(kernels.dtype), torch.rand(3, 2)
    experts, results = torch.tensor([[0, 2], [1, 2], [0, 1]]).int(), []
    for each in (kernels, reference):
        first, second = each.stack(map(each.pack, ups, biases), 3), map(each.pack, downs)
        out = x.to(each.device, each.dtype, copy=True)
        routes = Routes(experts.to(each.device), weights.to(each.device))
        with taking(kernels, "few rows" if gate == "mxfp4" else "Triton"):
            each.mix_experts(out, routes, ExpertMlps(first, activation, each.stack(second, 3)), out)
        results.append(out)
    assert_close(*results)


@pytest.mark.parametrize(
    ("shape", "bits"), [("q4_0", 4.5), ("q5_0", 5.5), ("q6_k", 6.5625), ("nvfp4", 4.5625)]
)
def test_codes_and_scales_stay_packed(kernels, shape, bits):
    assert kernels.pack(random_quantised(shape, 32, 512)).data.nbytes == 32 * 512 * bits / 8


def test_what_fits_no_layout_is_refused_by_name(kernels):
    matrices = [kernels.pack(random_quantised(shape, 16, 32)) for shape in ("q4_0", "q8_0")]
    with pytest.raises(ValueError, match="expert 1 is not quantised in the same way"):
        kernels.stack(matrices, 2)
    codes = Codes(torch.zeros(1, 32).byte(), (0.0, 0.5), (Factor(torch.ones(1, 1), 32),))
    with pytest.raises(ValueError, match=r"2 values from 0\.0 to 0\.5"):
        kernels.pack(Quantised.of(lambda rows: codes, 1, 32))

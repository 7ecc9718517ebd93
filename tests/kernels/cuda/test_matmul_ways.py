"""The ways of a matmul: which are offered, that each is right, and that a wrong one is replaced."""

import pytest
import torch
import torch.nn.functional as F

from prefixserve.kernels.cuda.backend import CudaKernels
from prefixserve.kernels.cuda.matmul import ways
from prefixserve.kernels.experts import Routes
from prefixserve.kernels.quantised import Fp8Activations, concatenate
from support.backends import CUDA, ON_GPU, assert_close, backend
from support.gpu_ways import passed_ways, taking, trying_all
from support.quantised import random_quantised

DYNAMIC = Fp8Activations()


@pytest.fixture
def kernels():
    return backend(f"{CUDA}-bfloat16")


@pytest.fixture
def with_fp8(kernels):
    if kernels.gpu.capability != (9, 0):
        pytest.skip("only Hopper has every FP8 way")
    return kernels


def linear(kernels, x, matrix):
    out = torch.full((len(x), matrix.outputs), torch.nan, dtype=x.dtype, device=kernels.device)
    kernels.linear(x.to(kernels.device), matrix, out)
    return out


def kinds(findings):
    assert not findings.failures
    return list(dict.fromkeys(name.partition(",")[0] for name in passed_ways(findings)))


def in_fp8(x, span, static_scale=None):
    """What is left of `x` after rounding to FP8, with a scale for each `span` inputs."""
    groups = x.float().unflatten(1, (-1, span))
    scales = static_scale or groups.abs().amax(2, keepdim=True) / 448
    codes = (groups * (1 / scales)).clamp(-448, 448).to(torch.float8_e4m3fn)
    return (codes.float() * scales).flatten(1)


@pytest.mark.parametrize(
    ("form", "activations", "rows", "expected"),
    [
        ("plain", None, 2, ["cuBLAS", "few rows", "Triton"]),
        ("q4_0", None, 2, ["few rows", "Triton"]),
        ("gptq", None, 300, ["widened", "Triton"]),
        ("fp8_by_row", None, 300, ["widened", "Triton"]),
        ("fp8", DYNAMIC, 300, ["torch._scaled_mm", "Triton in FP8", "widened", "Triton"]),
        ("fp8_by_row", Fp8Activations(0.02), 40, ["Triton", "torch._scaled_mm", "Triton in FP8"]),
    ],
)
def test_every_way_passes_its_trial(with_fp8, form, activations, rows, expected):
    shape = 48, 512
    weight = random_quantised(form, *shape, None, activations) if form != "plain" else None
    matrix = with_fp8.pack(weight or torch.randn(shape), torch.randn(48))
    with trying_all(with_fp8) as findings:
        linear(with_fp8, torch.zeros(rows, 512, dtype=with_fp8.dtype), matrix)
    assert kinds(findings) == expected


@pytest.mark.parametrize("way", ["torch._scaled_mm", "Triton in FP8"])
@pytest.mark.parametrize(
    ("form", "span", "static_scale"),
    [("fp8_by_row", 512, None), ("fp8_by_row", 512, 0.004), ("fp8", 128, None)],
)
def test_inputs_are_rounded_as_the_checkpoint_says(with_fp8, way, form, span, static_scale):
    """The static scale clips the larger inputs. The second part's is smaller, and is not used."""
    schemes = Fp8Activations(static_scale), Fp8Activations(static_scale and static_scale / 9)
    parts = [
        random_quantised(form, n, 512, None, s) for n, s in zip((128, 16), schemes, strict=True)
    ]
    weight, bias = concatenate(parts), torch.randn(144)
    x = (torch.randn(35, 512) * torch.rand(35, 4).repeat_interleave(128, 1)).to(with_fp8.dtype)
    x[3] = 0
    with taking(with_fp8, way):
        out = linear(with_fp8, x, with_fp8.pack(weight, bias))
    rounded = in_fp8(x, span, static_scale).nan_to_num()
    expected = F.linear(rounded, weight.dequantised(), bias)
    assert (out.cpu() - expected).norm() < 0.005 * expected.norm()  # FP8's own error is 0.025.


def test_blocks_that_a_shard_has_shifted_do_not_go_to_torch(with_fp8):
    matrix = with_fp8.pack(random_quantised("fp8", 256, 512, None, DYNAMIC)[64:192])
    with trying_all(with_fp8) as findings:
        linear(with_fp8, torch.zeros(40, 512, dtype=with_fp8.dtype), matrix)
    assert kinds(findings) == ["Triton", "Triton in FP8"]


@pytest.mark.parametrize(("capability", "invariant"), [((8, 6), False), ((9, 0), True)])
def test_inputs_keep_16_bits_on_older_cards_and_in_the_invariant_mode(
    kernels, monkeypatch, capability, invariant
):
    monkeypatch.setattr(kernels.gpu, "capability", capability)
    kernels = CudaKernels(kernels.dtype, kernels.gpu, batch_invariant=invariant)
    weight = random_quantised("fp8_by_row", 16, 128, None, DYNAMIC)
    x = torch.randn(300, 128).to(kernels.dtype)
    expected = F.linear(x.float(), weight.dequantised())
    out = linear(kernels, x, kernels.pack(weight))
    assert (out.cpu() - expected).norm() < 0.005 * expected.norm()


def test_a_large_weight_is_widened_in_pieces(kernels, monkeypatch):
    monkeypatch.setattr(ways, "_WIDENED_BYTES", 256 * 64 * 2)
    weight, bias = random_quantised("q4_k", 600, 64), torch.randn(600)
    x = torch.randn(200, 64).to(kernels.dtype)
    with taking(kernels, "widened"):
        out = linear(kernels, x, kernels.pack(weight, bias))
    assert_close(out, F.linear(x.float(), weight.dequantised(), bias))


def test_a_step_takes_the_memory_for_widening_whichever_way_it_chooses(kernels, monkeypatch):
    shapes, empty = [], kernels.gpu.empty
    monkeypatch.setattr(kernels.gpu, "empty", lambda *s, **k: shapes.append(s) or empty(*s, **k))
    matrix = kernels.pack(random_quantised("q4_0", 48, 64))
    with taking(kernels, "Triton"):
        linear(kernels, torch.zeros(300, 64, dtype=kernels.dtype), matrix)
    assert (48, 64) in shapes


@pytest.mark.parametrize(
    ("form", "activations", "rows", "kind", "fused"),
    [
        ("plain", None, 1, "silu", "1 x 128 to 256, bias, silu"),
        ("q4_k", None, 2, "gelu_tanh", "2 x 128 to 256, bias, gelu_tanh"),
        ("fp8_by_row", DYNAMIC, 40, "silu", "64 x 128 to 128, FP8 inputs, after silu"),
    ],
)
def test_a_gated_activation_shares_a_launch(
    with_fp8, reference, monkeypatch, form, activations, rows, kind, fused
):
    def weight(outputs):
        plain = torch.randn(outputs, 128) / 16
        return plain if form == "plain" else random_quantised(form, outputs, 128, None, activations)

    first, second, bias = weight(256), weight(128), torch.randn(256)
    x, results = torch.randn(rows, 128).to(with_fp8.dtype), []
    monkeypatch.setattr(with_fp8, "activate", None)
    with trying_all(with_fp8) as findings:
        for each in with_fp8, reference:
            out = x.to(each.device, each.dtype, copy=True)
            gate_up, down = each.pack(first, bias), each.pack(second)
            each.gated_mlp(out, gate_up, kind, down, out.new_empty(rows, 256), out)
            results.append(out.float().cpu())
    assert not findings.failures
    assert any(fused in shapes for shapes in findings.seconds.values())
    assert (results[0] - results[1]).norm() < (0.06 if activations else 0.02) * results[1].norm()


@pytest.mark.parametrize(
    ("form", "activations", "tokens", "expected"),
    [
        ("plain", None, 1, ["Triton", "few rows"]),
        ("q4_0", None, 1, ["few rows", "Triton"]),
        ("fp8", DYNAMIC, 30, ["Triton in FP8", "Triton"]),
        ("fp8_by_row", Fp8Activations(0.02), 30, ["Triton in FP8", "Triton"]),
    ],
)
def test_every_way_of_experts_passes_its_trial(
    with_fp8, reference, form, activations, tokens, expected
):
    def weight(*shape):
        plain = torch.randn(shape) / 16
        return plain if form == "plain" else random_quantised(form, *shape, None, activations)

    ups, biases = [weight(48, 256) for _ in range(3)], torch.randn(3, 48)
    x, experts = torch.randn(tokens, 256), torch.rand(tokens, 3).topk(2).indices.int()
    x = in_fp8(x, 128 if form == "fp8" else 256).to(with_fp8.dtype)
    results = []
    with trying_all(with_fp8) as findings:
        for each in with_fp8, reference:
            inner = torch.empty(2 * tokens, 24, dtype=each.dtype, device=each.device)
            routes = Routes(experts.to(each.device), torch.ones(tokens, 2, device=each.device))
            up = each.stack(map(each.pack, ups, biases), 3)
            each.expand_experts(x.to(each.device, each.dtype), routes, up, "silu", inner)
            results.append(inner)
    assert kinds(findings) == expected
    assert_close(*results)


@pytest.mark.skipif(ON_GPU, reason="the faults are planted in the emulator")
@pytest.mark.parametrize(
    ("form", "method", "way"),
    [("plain", "matmul", "cuBLAS"), ("fp8_by_row", "scaled_matmul", "torch._scaled_mm")],
)
def test_a_library_that_computes_wrongly_is_replaced(kernels, monkeypatch, form, method, way):
    right = getattr(kernels.gpu, method)
    monkeypatch.setattr(kernels.gpu, method, lambda *args: (right(*args), args[-1][:, -1].neg_()))
    weight = random_quantised("fp8_by_row", 16, 128, None, DYNAMIC)
    matrix = kernels.pack(weight.dequantised() if form == "plain" else weight)
    x = in_fp8(torch.randn(200, 128), 128).to(kernels.dtype)
    with trying_all(kernels) as findings:
        out = linear(kernels, x, matrix)
    assert [list(failed) for failed in findings.failures.values()] == [[way]]
    assert_close(out, F.linear(x.float(), weight.dequantised()))

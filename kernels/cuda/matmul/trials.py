"""Builds the problems on which the tuner checks and times the ways of a matmul.

A trial multiplies random inputs by the real weight. The reference computes a sample of the result.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ...accuracy import TOLERANCES, exact_in_fp8
from ...experts import Routes
from ...linear import Activation, Matrix
from ...reference.backend import ReferenceKernels
from ..gpu import Gpu
from ..tuning import Trial
from . import launch
from .fp8 import static_scale
from .launch import Gating, Matmul
from .layouts import unpacked

Way = Callable[[Gpu, Matmul], None]

_ROWS = 32  # about as many are compared
_PICKS = 6
_OUTPUTS = 48
_SHORT_ROWS = 64  # Up to here, what a way does before its inputs are ready matters.


def trial(gpu: Gpu, like: Matmul) -> Trial[Way]:
    """Return a trial with the shapes and the weight of `like`."""
    generator = torch.Generator(gpu.device).manual_seed(0)
    x = torch.randn(like.x.shape, generator=generator, device=gpu.device, dtype=like.x.dtype)
    if like.block.activations:
        x = exact_in_fp8(x, static_scale(like))
    matmul = like._replace(x=x, out=gpu.empty(*like.out.shape, dtype=like.out.dtype))
    if like.picks:
        tokens, chosen = like.picks.experts.shape
        merits = torch.rand(tokens, len(like.data), generator=generator, device=gpu.device)
        matmul = matmul._replace(picks=like.picks.sort(merits.topk(chosen).indices.int()))
    rows = _sample(len(like.out), _PICKS if like.picks else _ROWS)
    columns = _sample(like.out.shape[1], _OUTPUTS)
    expected = _expected(matmul, rows, columns)
    quantised = like.block.layout.kind != "plain"
    if like.gating:
        gating = _gating(x, like.gating.kind, generator)
        matmul = matmul._replace(x=gating.halves[:, : x.shape[1]], gating=gating)
    source = x.float()[None] if len(x) <= _SHORT_ROWS else None

    def run(way: Way) -> None:
        if source is not None:  # As in a step, a short kernel writes the inputs.
            launch.finish(gpu, source, None, x)
        way(gpu, matmul)

    return Trial(
        run,
        matmul.out[rows, columns],
        expected.to(gpu.device),
        TOLERANCES[torch.int8 if quantised else x.dtype],
        # A real weight has rows far larger than others, and so are their rounding errors.
        usual_size=float(expected.abs().max()),
    )


def _gating(x: Tensor, kind: Activation, generator: torch.Generator) -> Gating:
    """Return random gates, and the second halves with which they give `x`."""
    gates = torch.rand(x.shape[1], generator=generator, device=x.device, dtype=x.dtype) + 0.5
    factors = torch.empty(1, len(gates))
    ReferenceKernels().activate(gates.float().cpu()[None], kind, factors)
    ups = (x / factors.to(x.device)).to(x.dtype)
    return Gating(torch.cat([gates.expand_as(x), ups], 1), kind)


def _sample(count: int, wanted: int) -> slice:
    """Return an odd step through `count` indices, which meets all places in a tile and the last."""
    step = count // wanted | 1
    return slice((count - 1) % step, count, step)


def _expected(matmul: Matmul, rows: slice, columns: slice) -> Tensor:
    reference = ReferenceKernels()
    x, data, bias, block, out, picks, activation, _ = matmul
    indices = torch.arange(len(out))[rows]
    outputs = torch.arange(out.shape[1])[columns]
    expected = torch.empty(len(indices), len(outputs))
    values = x[indices // (len(out) // len(x))].float().cpu()
    if block.outputs > out.shape[1]:
        outputs = torch.cat([outputs, outputs + out.shape[1]])

    def matrix(data: Tensor, bias: Tensor | None) -> Matrix:
        if block.layout.kind == "plain":
            weight = block.rows_as(x.dtype, data, x.shape[1])[outputs]
        else:
            weight = unpacked(data, block, x.shape[1], outputs)
        return reference.pack(weight.cpu(), None if bias is None else bias[outputs].cpu())

    if not picks and not activation:
        reference.linear(values, matrix(data, bias), expected)
        return expected
    if picks:
        experts = picks.experts.flatten()[rows].tolist()
        matrices = [matrix(data[e], None if bias is None else bias[e]) for e in experts]
    else:
        matrices = [matrix(data, bias)] * len(indices)
    stack = reference.stack(matrices, len(matrices))
    routes = Routes(torch.arange(len(matrices))[:, None], torch.ones(len(matrices), 1))
    if activation:
        reference.expand_experts(values, routes, stack, activation, expected)
    else:
        reference.contract_experts(values, routes, stack, expected)
    return expected

"""Launches the mixture-of-experts kernels in `csrc/experts/`.

Each expert is an ordinary packed matrix. A `Stack` is an array of `Matrix` structs that point to
them.
"""

from collections.abc import Callable, Iterable
from typing import get_args

import torch
from torch import Tensor

from ..experts import ClippedSwiglu, ExpertMlps, Routes, Routing
from ..interface import Kernels
from ..linear import Activation, Matrix, Stack
from .arguments import ints, of_matrix, rows
from .launcher import Argument


class CpuExperts(Kernels):
    """The expert operations of `CpuKernels`."""

    _launch: Callable[..., None]

    def stack(self, matrices: Iterable[Matrix], count: int) -> Stack:
        kept = tuple(matrices)
        structs = [
            [field.data_ptr() if isinstance(field, Tensor) else field or 0 for field in fields]
            for fields in map(of_matrix, kept)
        ]
        return Stack(kept, torch.tensor(structs, dtype=torch.int64))

    def route(
        self,
        logits: Tensor,
        routing: Routing,
        out: Routes,
        bias: Tensor | None = None,
        scales: Tensor | None = None,
    ) -> None:
        self._launch(
            "route",
            *(*rows(logits), *logits.shape, routing.chosen, routing.scores == "softmax"),
            *(routing.normalise, float(routing.scale), routing.groups, routing.kept_groups),
            *(bias, scales, ints(out.experts), routing.chosen, *rows(out.weights)),
        )

    def mix_experts(self, x: Tensor, routes: Routes, mlps: ExpertMlps, out: Tensor) -> None:
        assert x.shape == out.shape and x.shape[1] == mlps.up.matrices[0].inputs
        first = _first_half(x, mlps.up, mlps.activation)
        self._mix(routes, mlps.up, first, None, mlps.inner_size, (mlps.down.data, *rows(out)))

    def expand_experts(
        self,
        x: Tensor,
        routes: Routes,
        up: Stack,
        activation: Activation | ClippedSwiglu,
        inner: Tensor,
    ) -> None:
        self._mix(routes, up, _first_half(x, up, activation), inner, inner.shape[1], (None,) * 3)

    def contract_experts(self, inner: Tensor, routes: Routes, down: Stack, out: Tensor) -> None:
        self._mix(routes, down, (None,) * 6, inner, inner.shape[1], (down.data, *rows(out)))

    def add_routed(self, shared: Tensor, gate: Tensor | None, routed: Tensor) -> None:
        self._launch("add_routed", *rows(shared), *rows(gate), *rows(routed), *shared.shape)

    def _mix(
        self,
        routes: Routes,
        stack: Stack,
        first_half: tuple[Argument, ...],
        inner: Tensor | None,
        size: int,
        second_half: tuple[Argument, ...],
    ) -> None:
        """Launch `MixExperts`. A half whose arguments are all None is skipped."""
        picks = *routes.experts.shape, ints(routes.experts), routes.weights, len(stack.matrices)
        self._launch("mix_experts", *picks, *first_half, *rows(inner), size, *second_half)


def _first_half(x: Tensor, up: Stack, kind: Activation | ClippedSwiglu) -> tuple[Argument, ...]:
    """Return the fields of `MixExperts` for the up projection and the activation."""
    if isinstance(kind, ClippedSwiglu):
        return *rows(x), up.data, 0, float(kind.alpha), float(kind.limit)
    return *rows(x), up.data, get_args(Activation).index(kind), 0.0, 0.0

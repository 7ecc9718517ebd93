"""Experts on the CPU. Each is an ordinary packed matrix, which a table of structs leads to."""

from collections.abc import Callable, Iterable
from typing import get_args

import torch
from torch import Tensor

from ..experts import ClippedSwiglu, ExpertMlps, Routes, Routing, Stack
from ..interface import Activation, Kernels, Matrix
from .arguments import ints, of_matrix, rows


class CpuExperts(Kernels):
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
        if isinstance(kind := mlps.activation, ClippedSwiglu):
            activation = 0, float(kind.alpha), float(kind.limit)
        else:
            activation = get_args(Activation).index(kind), 0.0, 0.0
        self._launch(
            "mix_experts",
            *(*rows(x), *routes.experts.shape, ints(routes.experts), routes.weights),
            *(len(mlps.up.matrices), mlps.up.data, mlps.down.data, *activation, *rows(out)),
        )

    def add_routed(self, shared: Tensor, gate: Tensor | None, routed: Tensor) -> None:
        self._launch("add_routed", *rows(shared), *rows(gate), *rows(routed), *shared.shape)

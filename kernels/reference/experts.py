"""The reference for a mixture of experts. It runs one expert after another in plain torch."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..experts import ClippedSwiglu, ExpertMlps, Routes, Routing
from ..interface import Kernels
from ..linear import Activation, Matrix, Stack


class ReferenceExperts(Kernels):
    """The expert operations of `ReferenceKernels`."""

    def stack(self, matrices: Iterable[Matrix], count: int) -> Stack:
        return Stack(tuple(matrices), torch.arange(count))

    def route(
        self,
        logits: Tensor,
        routing: Routing,
        out: Routes,
        bias: Tensor | None = None,
        scales: Tensor | None = None,
    ) -> None:
        softmax = routing.scores == "softmax"
        scores = logits.softmax(1) if softmax else logits.sigmoid()
        ranking_scores = (
            (logits if softmax else scores) + (0 if bias is None else bias)
        ).nan_to_num()
        if routing.kept_groups < routing.groups:
            groups = ranking_scores.unflatten(1, (routing.groups, -1))
            merits = groups.topk(1 if softmax else 2).values.sum(2)
            closed = _ranked(merits)[:, routing.kept_groups :]
            groups[torch.arange(len(groups))[:, None], closed] = -torch.inf
        experts = _ranked(ranking_scores)[:, : routing.chosen].sort().values
        weights = scores.gather(1, experts)
        if routing.normalise:
            weights /= weights.sum(1, keepdim=True) + 1e-20
        out.experts.copy_(experts)
        out.weights.copy_(weights * routing.scale * (1 if scales is None else scales[experts]))

    def mix_experts(self, x: Tensor, routes: Routes, mlps: ExpertMlps, out: Tensor) -> None:
        inner = torch.empty(routes.experts.numel(), mlps.inner_size)
        self.expand_experts(x, routes, mlps.up, mlps.activation, inner)
        self.contract_experts(inner, routes, mlps.down, out)

    def expand_experts(
        self,
        x: Tensor,
        routes: Routes,
        up: Stack,
        activation: Activation | ClippedSwiglu,
        inner: Tensor,
    ) -> None:
        by_token = inner.unflatten(0, routes.experts.shape)
        for expert in routes.experts.unique().tolist():
            tokens, picks = (routes.experts == expert).nonzero().unbind(1)
            projected = self._matmul(x[tokens], up.matrices[expert])
            by_token[tokens, picks] = self._activated(projected, activation, inner.shape[1])

    def contract_experts(self, inner: Tensor, routes: Routes, down: Stack, out: Tensor) -> None:
        sums = torch.zeros_like(out)
        by_token = inner.unflatten(0, routes.experts.shape)
        for expert in routes.experts.unique().tolist():
            tokens, picks = (routes.experts == expert).nonzero().unbind(1)
            outputs = self._matmul(by_token[tokens, picks], down.matrices[expert])
            sums[tokens] += outputs * routes.weights[tokens, picks, None]
        out.copy_(sums)

    def add_routed(self, shared: Tensor, gate: Tensor | None, routed: Tensor) -> None:
        shared.mul_(1 if gate is None else F.sigmoid(gate)).add_(routed)

    def _matmul(self, x: Tensor, matrix: Matrix) -> Tensor:
        out = torch.empty(len(x), matrix.outputs)
        self.linear(x, matrix, out)
        return out

    def _activated(self, x: Tensor, kind: Activation | ClippedSwiglu, size: int) -> Tensor:
        gate, up = x[:, :size], x[:, size:]
        if isinstance(kind, ClippedSwiglu):
            gate, up = gate.clamp(max=kind.limit), up.clamp(-kind.limit, kind.limit)
            return (up + 1) * gate * F.sigmoid(kind.alpha * gate)
        self.activate(gate, kind, gate, up if up.shape[1] else None)
        return gate


def _ranked(ranking_scores: Tensor) -> Tensor:
    return ranking_scores.argsort(dim=1, descending=True, stable=True)

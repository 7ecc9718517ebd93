"""A mixture of experts: a router sends each token through a few of many MLPs."""

from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from ....kernels.exchange import Rank
from ....kernels.experts import ClippedSwiglu, ExpertMlps, Routes, Routing
from ....kernels.linear import Activation, Stack
from ..loading.input_shards import IndivisibleInputs
from ..loading.source import ExpertWeights, WeightSource
from .base import Forward, Module, Shapes, Sublayer, Workspace
from .linear import Linear, rank_rows
from .mlp import GatedMlp, Mlp


@dataclass
class Router(Module):
    """Chooses each token's experts and their weights.

    Its matrix is not a `Linear`, so no adapter can target it.
    """

    name: str
    inputs: int
    routing: Routing
    # The name of a bias that affects which experts are chosen, not their weights.
    choice_bias: str | None = None
    expert_scales: str | None = None  # the name of a vector that scales each expert's weight

    def weight_shapes(self) -> Shapes:
        count = self.routing.experts
        shapes: Shapes = {f"{self.name}.weight": (count, self.inputs)}
        for name in (self.choice_bias, self.expert_scales):
            if name:
                shapes[name] = (count,)
        return shapes

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        def buffer(name: str, columns: int, dtype: torch.dtype) -> Tensor:
            size = workspace.step_tokens, columns
            return workspace.shared((name, columns), lambda: torch.zeros(size, dtype=dtype))

        count = self.routing.experts
        chosen = self.routing.chosen
        self.matrix = source.matrix({self.name: count}, self.inputs)
        self._bias = source.vector(self.choice_bias, count) if self.choice_bias else None
        self._scales = source.vector(self.expert_scales, count) if self.expert_scales else None
        self._logits = buffer("router_logits", count, torch.float32)
        self._experts = buffer("route_experts", chosen, torch.int32)
        self._weights = buffer("route_weights", chosen, torch.float32)

    def run(self, x: Tensor, forward: Forward) -> Routes:
        tokens = x.shape[0]
        logits = self._logits[:tokens]  # [tokens, experts]
        routes = Routes(self._experts[:tokens], self._weights[:tokens])  # each [tokens, chosen]
        forward.kernels.linear(x, self.matrix, logits)
        forward.kernels.route(logits, self.routing, routes, self._bias, self._scales)
        return routes


@dataclass(kw_only=True)
class ResidualRouter(Router):
    """Gemma 4's router, which reads the residual through its own norm and ignores `x`."""

    # The name of the norm's weight, which is stored times the square root of its size.
    input_scale: str
    eps: float

    def weight_shapes(self) -> Shapes:
        return super().weight_shapes() | {self.input_scale: (self.inputs,)}

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        super().load(source, workspace)
        self._norm = source.vector(self.input_scale, self.inputs) * self.inputs**-0.5
        self._normed = workspace.scratch("router_input", self.inputs)

    def run(self, x: Tensor, forward: Forward) -> Routes:
        normed = self._normed[: x.shape[0]]
        forward.kernels.rms_norm(forward.residual, self._norm, self.eps, normed)
        return super().run(normed, forward)


@dataclass
class Experts(Sublayer):
    """The routed experts of one layer, with any shared expert."""

    router: Router
    up: ExpertWeights  # includes the gate projection, if there is one
    activation: Activation | ClippedSwiglu
    down: ExpertWeights
    shared: Sublayer | None = None  # the shared expert: an MLP that every token goes through
    shared_gate: Linear | None = None  # has one output, whose sigmoid scales the shared expert
    # Projections to the routed experts' narrower width, and back.
    latent: tuple[Linear, Linear] | None = None

    def weight_shapes(self) -> Shapes:
        stacks = {
            stack.name: (stack.count, stack.outputs, stack.inputs) for stack in (self.up, self.down)
        }
        return super().weight_shapes() | stacks

    def can_split(self, rank: Rank) -> bool:
        return super().can_split(rank) and min(self.down.inputs, self.down.outputs) >= rank.size

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        """Load a slice of every expert, so that ranks have equal work whichever are chosen."""
        super().load(source, workspace)
        up_rows = None
        if workspace.exchange:
            size = self.down.inputs
            sections = [(size, 1)] * (self.up.outputs // size)  # the gate, if any, and up
            up_rows = rank_rows(workspace.exchange.rank, *sections)
        up = workspace.kernels.stack(source.experts(self.up, up_rows), self.up.count)
        down = self._load_down(source, workspace)
        self.mlps = ExpertMlps(up, self.activation, down)
        self._splits_inputs = down.matrices[0].inputs < self.down.inputs
        # One all-reduce serves the routed experts and the shared one, if both give partial sums.
        self._reduces_last = False
        if self._splits_inputs and isinstance(self.shared, GatedMlp | Mlp) and not self.latent:
            self._reduces_last = self.shared.down.reduces
            self.shared.down.reduces = False
        if self.shared:
            self._routed = workspace.scratch("routed", self.router.inputs)
        if self.shared_gate:
            self._gate = workspace.scratch("shared_gate", 1)
        if self.latent:
            self._latent = workspace.scratch("experts_latent", self.up.inputs)

    def run(self, x: Tensor, forward: Forward) -> None:
        kernels = forward.kernels
        tokens = x.shape[0]
        routed = self._routed[:tokens] if self.shared else x
        routes = self.router.run(x, forward)
        if self.latent:
            narrow, widen = self.latent
            latent = self._latent[:tokens]
            narrow.run(x, latent, forward)
            self._run_routed(latent, routes, latent, forward)
            widen.run(latent, routed, forward)
        else:
            self._run_routed(x, routes, routed, forward)
        if self.shared:
            gate = None
            if self.shared_gate:
                gate = self._gate[:tokens]
                self.shared_gate.run(x, gate, forward)
            self.shared.run(x, forward)
            kernels.add_routed(x, gate, routed)
        if self._reduces_last:
            assert forward.exchange
            forward.exchange.merge(x)

    def _load_down(self, source: WeightSource, workspace: Workspace) -> Stack:
        """Load the down projections: whole, cut by their inputs, or else cut by their outputs."""
        stack = workspace.kernels.stack
        down = self.down
        if not workspace.exchange:
            return stack(source.experts(down), down.count)
        rank = workspace.exchange.rank
        if rank.splits_sums:
            with suppress(IndivisibleInputs):
                return stack(source.by_inputs(rank).experts(down), down.count)
        chosen = self.router.routing.chosen
        self._inner_shard = workspace.scratch("own_inner", chosen * len(rank.shard(down.inputs)))
        self._inner = workspace.scratch("experts_inner", chosen * down.inputs)
        return stack(source.experts(down, rank_rows(rank, (down.outputs, 1))), down.count)

    def _run_routed(self, x: Tensor, routes: Routes, out: Tensor, forward: Forward) -> None:
        """Write the weighted sum of each token's chosen experts to `out`."""
        kernels = forward.kernels
        mlps = self.mlps
        if not forward.exchange:
            kernels.mix_experts(x, routes, mlps, out)
            return
        if self._splits_inputs:
            kernels.mix_experts(x, routes, mlps, out)
            if not self._reduces_last:
                forward.exchange.merge(out)
            return
        # Each rank computes a slice of the intermediate values, and then a slice of the output.
        pairs = routes.experts.numel()  # tokens * chosen
        out_shard = forward.rank_columns(out)
        inner_shard = self._inner_shard[: len(x)].view(pairs, -1)
        inner = self._inner[: len(x)].view(pairs, -1)
        kernels.expand_experts(x, routes, mlps.up, mlps.activation, inner_shard)
        kernels.contract_experts(forward.gather(inner_shard, inner), routes, mlps.down, out_shard)
        forward.gather(out_shard, out)

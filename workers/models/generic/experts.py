"""Runs the modules of transformers' experts interface on the kernels."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import _default_apply_gate

from ....kernels.experts import ExpertMlps, Routes
from ....kernels.interface import Kernels
from ....kernels.linear import Matrix, Stack
from .fused import ACTIVATIONS
from .invariance import WholeVectors
from .packed import multiply
from .tape import launch


def expert_modules(model: nn.Module) -> dict[str, Any]:
    """Return the modules that `use_experts_implementation` has marked, by their names."""
    return {name: module for name, module in model.named_modules() if hasattr(module, "has_gate")}


class PackedExperts:
    """One layer's experts. It takes their weights out of `module`, and replaces its `forward`."""

    def __init__(self, module: Any, kernels: Kernels) -> None:
        self._module = module
        self._kernels = kernels
        self._up = self._take("gate_up_proj" if module.has_gate else "up_proj")
        self._down = self._take("down_proj")
        activation = ACTIVATIONS.get(type(getattr(module, "act_fn", None)))
        has_usual_gate = type(module)._apply_gate is _default_apply_gate and module.is_concatenated
        self._mlps = None
        if activation and has_usual_gate and not module.has_post_expert_norm:
            self._mlps = ExpertMlps(self._up, activation, self._down)
        module.forward = self.forward

    def forward(self, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        """Return the weighted sum of each token's experts. `x` is `[tokens, hidden size]`."""
        if self._mlps is None:
            return self._one_by_one(x, experts, weights)
        experts, order = experts.sort(1)
        weights = weights.gather(1, order).float().contiguous()
        x = x.to(self._kernels.dtype).contiguous()
        out = torch.empty_like(x)
        launch(self._mix, x, experts.int().contiguous(), weights, out)
        return out.float()

    def _mix(self, x: Tensor, experts: Tensor, weights: Tensor, out: Tensor) -> None:
        assert self._mlps
        self._kernels.mix_experts(x, Routes(experts, weights), self._mlps, out)

    def _one_by_one(self, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        """Run each chosen expert in turn, with the module's own code between the matmuls."""
        module = self._module
        activate = module._apply_gate if module.has_gate else module.act_fn
        out = torch.zeros_like(x)
        for expert in experts.unique().tolist():
            tokens, ranks = torch.where(experts == expert)
            inner = multiply(self._kernels, x[tokens], self._up.matrices[expert])
            with WholeVectors():
                inner = activate(inner)
            output = multiply(self._kernels, inner, self._down.matrices[expert])
            if module.has_post_expert_norm:
                output = module._apply_post_expert_norm(output, experts[tokens, ranks])
            out.index_add_(0, tokens, output * weights[tokens, ranks, None])
        return out

    def _take(self, name: str) -> Stack:
        module = self._module
        weights = module._parameters.pop(name).detach()
        biases = module._parameters.pop(f"{name}_bias").detach() if module.has_bias else None

        def matrices() -> Iterator[Matrix]:
            for index, weight in enumerate(weights.mT if module.is_transposed else weights):
                yield self._kernels.pack(weight, None if biases is None else biases[index])

        return self._kernels.stack(matrices(), len(weights))

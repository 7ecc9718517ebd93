"""Runs a tower's matmuls, attention and activations on the CPU kernels."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.activations import ACT2FN

from ....kernels.interface import Heads, Kernels
from ....kernels.linear import Activation
from .pausing import pause

ATTENTION = "prefixserve_tower"  # the name under which `_attend` is registered with transformers

_LARGE_TILE = 2048  # beyond this many patches, even one layer would hold up the engine too long
_ACTIVATIONS: dict[type, Activation] = {
    type(ACT2FN["gelu_pytorch_tanh"]): "gelu_tanh",
    type(ACT2FN["silu"]): "silu",
}


def on_kernels(module: nn.Module, kernels: Kernels) -> nn.Module:
    """Return what stands in for a module whose weights are loaded, which may be the module."""
    if isinstance(module, nn.Linear):
        return _Linear(module, kernels)
    if kind := _ACTIVATIONS.get(type(module)):
        return _Activation(kind, kernels)
    module.kernels = kernels  # type: ignore[assignment]  # for `_attend`
    return module


class _Linear(nn.Module):
    def __init__(self, linear: nn.Linear, kernels: Kernels) -> None:
        super().__init__()
        self._kernels = kernels
        self._matrix = kernels.pack(linear.weight, linear.bias)
        self.weight = linear.weight.new_empty(0)  # some callers read its type

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        out = x.new_empty(len(rows), self._matrix.outputs)
        self._kernels.linear(rows, self._matrix, out)
        if len(rows) > _LARGE_TILE:
            pause()
        return out.view(*x.shape[:-1], -1)


class _Activation(nn.Module):
    """An activation that works in place, on the output of the linear layer before it."""

    def __init__(self, kind: Activation, kernels: Kernels) -> None:
        super().__init__()
        self._kind = kind
        self._kernels = kernels

    def forward(self, x: Tensor) -> Tensor:
        rows = x.view(-1, x.shape[-1])
        self._kernels.activate(rows, self._kind, rows)
        return x


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *_: object, scaling: float, **__: object
) -> tuple[Tensor, None]:
    """Attend over one tile or window, with no mask. Inputs are `[1, heads, tokens, head size]`."""
    tokens, size = query.shape[2:]
    starts = torch.tensor([0, tokens], dtype=torch.int32)
    out = query.new_empty(tokens, query.shape[1] * size)
    pieces = key.shape[1] if tokens > _LARGE_TILE else 1
    inputs = [part[0].transpose(0, 1).chunk(pieces, 1) for part in (query, key, value)]
    for queries, keys, values, piece_out in zip(*inputs, out.chunk(pieces, 1), strict=True):
        qkv = torch.cat([queries, keys, values], 1).flatten(1)
        heads = Heads(queries.shape[1], keys.shape[1], size)
        module.kernels.segment_attention(qkv, heads, scaling, starts, piece_out)
        if pieces > 1:
            pause()
    return out[None], None


AttentionInterface.register(ATTENTION, _attend)

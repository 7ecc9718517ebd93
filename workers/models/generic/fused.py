"""Replaces a model's RMSNorms and activations with the kernels, which take one call for each."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import activations

from ....kernels.interface import Kernels
from ....kernels.linear import Activation
from .tape import launch

ACTIVATIONS: dict[type, Activation] = {
    nn.SiLU: "silu",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    activations.ReLUSquaredActivation: "relu2",
}


def fuse(model: nn.Module, kernels: Kernels) -> None:
    """Give each such module a `forward` that calls a kernel. Activations must be float32."""
    for module in model.modules():
        if kind := ACTIVATIONS.get(type(module)):
            module.forward = partial(_run, module.forward, partial(_activate, kernels, kind), None)
        elif norm := _as_rms_norm(module):
            kernel = partial(_rms_norm, kernels, *norm)
            module.forward = partial(_run, module.forward, kernel, len(norm[0]))


def _as_rms_norm(module: nn.Module) -> tuple[Tensor, float] | None:
    """Return the weight and epsilon with which the module computes a plain RMSNorm, if it does.

    Families store the weight in several ways, so it is read from the module's output.
    """
    stored: Any = getattr(module, "weight", None)
    eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    if not (type(module).__name__.endswith("RMSNorm") and eps and getattr(stored, "ndim", 0) == 1):
        return None
    size = len(stored)
    weight = module(torch.full((1, 1, size), 2.0**20)).flatten()
    # The rows have a mean, uneven parts, and in one case the size of epsilon.
    x = torch.linspace(-1, 2, size) * torch.tensor([1.0, eps**0.5])[None, :, None]
    is_plain = torch.allclose(module(x), nn.functional.rms_norm(x, (size,), weight, eps), 1e-5)
    return (weight, eps) if is_plain else None


def _run(own: Callable, kernel: Callable, size: int | None, *args: Any, **kwargs: Any) -> Tensor:
    """Apply `kernel` to the rows of the one argument. Any other call goes to the `own` code."""
    if kwargs or len(args) != 1 or size not in (None, args[0].shape[-1]):
        return own(*args, **kwargs)
    rows = args[0].reshape(-1, args[0].shape[-1]).float().contiguous()
    out = torch.empty_like(rows)
    launch(kernel, rows, out)
    return out.view(args[0].shape)


def _activate(kernels: Kernels, kind: Activation, x: Tensor, out: Tensor) -> None:
    kernels.activate(x, kind, out)


def _rms_norm(kernels: Kernels, weight: Tensor, eps: float, x: Tensor, out: Tensor) -> None:
    kernels.rms_norm(x, weight, eps, out)

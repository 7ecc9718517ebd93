"""Keeps the torch operations that remain in a model from depending on the batch, on the CPU.

On one thread, torch treats a row alike wherever it lies, with two exceptions. Its matmuls pick
their algorithm by shape, so the kernels take those over. And a function such as `sigmoid` computes
the last few elements of a tensor with scalar code, which rounds differently from its vector code.
"""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_VECTOR_ELEMENTS = 64  # a multiple of what torch's vector loops take at once

_TRANSCENDENTAL = """
    cos sin exp expm1 log log1p tanh sigmoid silu gelu erf softplus mish log_sigmoid pow
"""
_EXACT_POWERS = (2, 3, 0.5, -0.5, -1)  # torch computes these by multiplying, dividing and `sqrt`
# These only move values, or round each result correctly.
_EXACT = """
    __get__ __getitem__ __rdiv__ __rsub__ __rtruediv__ __setitem__ abs add amax arange cat chunk
    clamp clamp_max clamp_min clip clone concat contiguous copy detach div dropout empty empty_like
    expand expand_as flatten float floor full full_like gather index_select masked_fill max maximum
    min minimum mul multiply neg new_empty new_full new_ones new_zeros ones ones_like pad permute
    reciprocal relu repeat repeat_interleave reshape reshape_as roll rsqrt scatter sort split sqrt
    square squeeze stack sub tensor to topk transpose type type_as unbind unflatten unsqueeze view
    view_as where zeros zeros_like
"""
# These sum along a row in an order that depends only on the row's length.
_BY_ROW = "layer_norm rms_norm softmax log_softmax mean sum var"
_PADDED = frozenset(_TRANSCENDENTAL.split())
_INDEPENDENT = frozenset(_EXACT.split() + _BY_ROW.split())


def function_name(func: Callable) -> str:
    """Return a torch function's name, without the mark of a variant that works in place."""
    name = func.__name__
    return name if name.startswith("__") else name.removesuffix("_")


def needs_whole_vectors(func: Callable, args: tuple, kwargs: dict[str, Any]) -> bool:
    """Return whether `WholeVectors` changes this call."""
    if func.__name__ not in _PADDED or not args or not isinstance(args[0], Tensor):
        return False
    has_other_tensors = any(isinstance(value, Tensor) for value in (*args[1:], *kwargs.values()))
    return not (has_other_tensors or kwargs.get("inplace") or _is_exact_power(func, args))


def is_independent(func: Callable, args: tuple, result: Any) -> bool:
    """Return whether this call is known to give each token the same bits in any batch."""
    first = result[0] if isinstance(result, tuple | list) and result else result
    if not isinstance(first, Tensor):
        return True
    if first.is_complex():
        return False
    if not first.is_floating_point() or _is_exact_power(func, args):
        return True
    return function_name(func) in _INDEPENDENT


def _is_exact_power(func: Callable, args: tuple) -> bool:
    is_power = func.__name__ == "pow" and len(args) == 2
    return is_power and not isinstance(args[1], Tensor) and args[1] in _EXACT_POWERS


class WholeVectors(TorchFunctionMode):
    """Pads the input of a transcendental function, so that vector code computes all of it."""

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not needs_whole_vectors(func, args, kwargs):
            return func(*args, **kwargs)
        x = args[0].contiguous()
        if not (spare := -x.numel() % _VECTOR_ELEMENTS):
            return func(x, *args[1:], **kwargs)
        padded = F.pad(x.view(-1), (0, spare))
        return func(padded, *args[1:], **kwargs)[: x.numel()].view(x.shape)


def with_whole_vectors(forward: Callable, *args: Any, **kwargs: Any) -> Any:
    """Call a module's `forward` under `WholeVectors`, which is too slow to leave on for all."""
    with WholeVectors():
        return forward(*args, **kwargs)

"""Tensors that take the place of weights, so that a model's matmuls and lookups come to us.

Intercepting at the weight serves every module alike: `nn.Linear`, GPT-2's `Conv1D`, a scaled
embedding, or a router that calls `F.linear` itself.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class WeightOperations(Protocol):
    """What can be done with one weight."""

    def multiply(self, x: Tensor, transposed: bool) -> Tensor:
        """Return `x @ weight.T` as a new tensor, or `x @ weight` if the weight is `transposed`."""

    def look_up(self, ids: Tensor) -> Tensor:
        """Return `weight[ids]`."""

    def member(self, index: int) -> "WeightOperations":
        """Return the operations of `weight[index]`, one matrix of a stack of experts."""

    def read(self) -> None:
        """Note, or refuse, that the model is using the weight's values in some other way."""


class WeightHandle(Tensor):
    """A float32 tensor of a weight's shape, whose uses go to its `operations`."""

    operations: WeightOperations

    @classmethod
    def of(cls, placeholder: Tensor, operations: WeightOperations) -> "WeightHandle":
        handle = placeholder.as_subclass(cls)
        handle.operations = operations
        return handle

    @classmethod
    def __torch_function__(
        cls, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.linear and isinstance(args[1], cls):
            bias = args[2] if len(args) > 2 else kwargs.get("bias")
            product = args[1].operations.multiply(args[0], transposed=False)
            return product if bias is None else product.add_(bias)
        if func is torch.addmm and isinstance(args[2], cls) and not kwargs:
            return args[2].operations.multiply(args[1], transposed=True).add_(args[0])
        if func is F.embedding and isinstance(args[1], cls):
            return args[1].operations.look_up(args[0])
        if func is torch.bmm and isinstance(args[1], cls):
            return _multiply_by_each(args[0], args[1])

        handles = [value for value in (*args, *kwargs.values()) if isinstance(value, cls)]
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
            if func is Tensor.__getitem__ and args[0].ndim == 3 and isinstance(args[1], int):
                return cls.of(result, args[0].operations.member(args[1]))
        # Asking for the shape or the dtype reads no values, and nor does a cast that does nothing.
        first = result[0] if isinstance(result, tuple | list) and result else result
        if isinstance(first, Tensor) and not isinstance(first, cls):
            for handle in handles:
                handle.operations.read()
        return result


def _multiply_by_each(x: Tensor, stack: WeightHandle) -> Tensor:
    """Return `torch.bmm(x, stack)`.

    Llama 4 gives every token to every expert, as zeros unless it was chosen. Those are skipped.
    """
    out = x.new_zeros(*x.shape[:2], stack.shape[2])
    chosen = x.any(2)
    for index in chosen.any(1).nonzero().flatten().tolist():
        operations = stack.operations.member(index)
        out[index, chosen[index]] = operations.multiply(x[index, chosen[index]], transposed=True)
    return out


def replace_parameters(model: nn.Module, replace: Callable[[str, Tensor], Tensor]) -> None:
    """Put `replace(name, parameter)` in each parameter's place. Tied ones stay tied.

    Each old parameter is released before the next is replaced.
    """
    owners: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        owners.setdefault(id(parameter), []).append(name)
    for names in owners.values():
        places = [name.rpartition(".") for name in names]
        tables = [(model.get_submodule(path)._parameters, key) for path, _, key in places]
        old = tables[0][0][tables[0][1]]
        assert old is not None
        new = replace(names[0], old)
        for table, key in tables:
            table[key] = new  # type: ignore[assignment]

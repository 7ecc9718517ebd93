"""One linear layer's tensors, checked as they are read."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .....kernels.quantised import SCALE_DTYPES
from ...checkpoint import ModelError
from ...checkpoint.quantisation import Quantisation

_USUAL_BLOCK = 128


@dataclass(frozen=True)
class StoredLinear:
    """The tensors of one linear layer, which a format's reader asks for by name."""

    title: str  # how error messages name the layer
    find: Callable[[str], Tensor | None]  # takes the last part of a name, such as `weight_scale`
    outputs: int
    inputs: int
    declared: Quantisation | None  # what the config says

    def error(self, what: str) -> ModelError:
        return ModelError(f"{self.title} {what}")

    def tensor(self, *names: str, shape: tuple[int, ...] | None = None) -> Tensor:
        """Return the first of the named tensors that exists, and check its shape."""
        for name in names:
            if (tensor := self.find(name)) is not None:
                if shape not in (None, tensor.shape):
                    raise self.error(
                        f"has {name} of the shape {tuple(tensor.shape)}, but its config implies "
                        f"{shape}"
                    )
                return tensor
        raise self.error(f"is quantised, but lacks {names[0]}")

    def scales(self, *names: str, shape: tuple[int, ...] | None = None) -> Tensor:
        """Return the first of the named scales. Bytes are read as E8M0 powers of two."""
        scales = self.tensor(*names, shape=shape)
        scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
        if scales.dtype not in SCALE_DTYPES or not scales.float().isfinite().all():
            raise self.error(f"has {names[0]} that are not finite numbers")
        return scales

    def group_size(self, size: int, count: int) -> int:
        """Return how many of `size` rows or columns share each of `count` scales."""
        groups = [scheme.group for scheme in self.declared.schemes] if self.declared else []
        for group_size in (size, 1, *groups, _USUAL_BLOCK, size // max(count, 1)):
            if group_size and -(-size // group_size) == count:
                return group_size
        raise self.error(f"has {count} scales along {size} weights, which fits no group size")


def unpacked(words: Tensor, bits: int) -> Tensor:
    """Unpack rows of 4-bit or 8-bit codes to a byte each, from the lowest bits of a word up."""
    data = words.contiguous().view(torch.uint8)
    return data if bits == 8 else torch.stack([data & 15, data >> 4], -1).flatten(-2)

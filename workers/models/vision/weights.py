"""Reads a vision tower's tensors, by the names that they have in a `Tower`."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

from torch import Tensor

from ....kernels.quantised import dequantised
from ..checkpoint import Checkpoint
from ..layers.base import Shapes
from ..loading.safetensors import SafetensorsFiles
from ..loading.schemes import CODES, read_quantised
from ..loading.schemes.stored import StoredLinear
from ..tensor_names import NEVER_NEEDED
from ..tensor_shapes import check_shapes
from .tower import Tower

_LAYER = re.compile(r".*\.(layers|blocks)\.\d+\.")


class TowerWeights(Protocol):
    """A tower's tensors in some file format. Quantised ones are read as floats."""

    def has_tower(self) -> bool:
        """Return whether any of the tower's tensors is stored."""

    def mismatch(self, names: Sequence[str]) -> tuple[list[str], list[str]]:
        """Return the stored names that are missing, and those that a layer would leave unread."""

    def check_shapes(self, shapes: Shapes) -> None:
        """Raise `ModelError` if a tensor has another shape. This reads no weights."""

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Return a tensor. Raises `ModelError` if it is missing or has another shape."""


class SafetensorsTowerWeights:
    def __init__(self, checkpoint: Checkpoint, tower: Tower) -> None:
        self._checkpoint = checkpoint
        self._headers = checkpoint.tensor_headers()
        self._stored = set(self._headers)
        self._prefixes = {
            child: next(filter(self._has_module, names), names[0])
            for child, names in (
                ("vision", tower.VISION_NAMES),
                ("projector", tower.PROJECTOR_NAMES),
            )
        }

    def has_tower(self) -> bool:
        return self._has_module(self._prefixes["vision"])

    def mismatch(self, names: Sequence[str]) -> tuple[list[str], list[str]]:
        read = set(map(self._stored_name, names))
        layers = tuple({match[0] for name in read if (match := _LAYER.match(name))})
        unread = {name for name in self._stored - read if name.startswith(layers)}
        missing = read - self._stored
        if self._checkpoint.quantisation:  # a layer has codes and scales in place of its weight
            modules = {name.removesuffix(".weight") for name in read}
            coded = {each for each in modules if any(f"{each}.{c}" in self._stored for c in CODES)}
            unread = {name for name in unread if name.rpartition(".")[0] not in coded}
            missing -= {f"{module}.weight" for module in coded}
        return list(missing), [name for name in unread if not NEVER_NEEDED.search(name)]

    def check_shapes(self, shapes: Shapes) -> None:
        expected = {self._stored_name(name): shape for name, shape in shapes.items()}
        check_shapes(self._checkpoint, self._headers, expected)

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        name = self._stored_name(name)
        if len(shape) == 2 and name.endswith(".weight"):
            module = name.removesuffix(".weight")
            stored = StoredLinear(
                f"model {self._checkpoint.name!r}: {module}",
                lambda part: self._files.find(f"{module}.{part}"),
                *shape,
                self._checkpoint.quantisation,
            )
            if (weight := read_quantised(stored)) is not None:
                return dequantised(weight)
        return self._files.tensor(name, shape)

    @cached_property
    def _files(self) -> SafetensorsFiles:
        return SafetensorsFiles(self._checkpoint)

    def _has_module(self, module: str) -> bool:
        return any(name.startswith(f"{module}.") for name in self._stored)

    def _stored_name(self, name: str) -> str:
        child, _, rest = name.partition(".")
        return f"{self._prefixes[child]}.{rest}"

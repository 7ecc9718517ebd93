"""Lays packed matrices out as plain bytes, which any process can map at any address and use."""

from ctypes import addressof, c_int64
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..linear import Matrix
from .build import compiler, load_quantised_library
from .memory import on_huge_pages
from .quantised import _LINE, _PART_FIELDS, PartedMatrix

# The fields of the struct `Part` that hold addresses. Each is 0 in a part that does not use it.
_CODE_POINTERS = [0]  # `routines`, in the library of quantised matmuls
_DATA_POINTERS = [1, _PART_FIELDS - 4, _PART_FIELDS - 3]  # `panels`, `table` and `order`


@dataclass(frozen=True)
class TensorPlace:
    """Where a tensor lies in the bytes."""

    start: int
    end: int
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class MatrixPlace:
    """Where a matrix lies in the bytes, and where it lay in the process that packed it."""

    data: TensorPlace
    bias: TensorPlace | None
    outputs: int
    inputs: int
    parts: int = 0  # 0 if it is not quantised
    data_address: int = 0
    library_address: int = 0


@dataclass(frozen=True)
class RelocatedMatrix(PartedMatrix):
    """A matrix whose `data` holds only this process's structs, which point into `shared`."""

    shared: Tensor


class _Relocator:
    @cached_property
    def _library_address(self) -> int:
        """The address of one symbol of the quantised library, which moves with all the others."""
        return addressof(c_int64.in_dll(load_quantised_library(*compiler()), "panel_width"))


class MatrixWriter(_Relocator):
    """Lists the bytes of matrices, without copying them."""

    def __init__(self) -> None:
        self.pieces: list[memoryview] = []
        self._size = 0

    def add(self, matrix: Matrix) -> MatrixPlace:
        data = self._add(matrix.data)
        bias = None if matrix.bias is None else self._add(matrix.bias)
        if not isinstance(matrix, PartedMatrix):
            return MatrixPlace(data, bias, matrix.outputs, matrix.inputs)
        addresses = matrix.data.data_ptr(), self._library_address
        return MatrixPlace(data, bias, matrix.outputs, matrix.inputs, matrix.parts, *addresses)

    def _add(self, tensor: Tensor) -> TensorPlace:
        dtype = str(tensor.dtype).removeprefix("torch.")
        place = TensorPlace(self._size, self._size + tensor.nbytes, dtype, tuple(tensor.shape))
        padding = bytes(-tensor.nbytes % _LINE)
        self.pieces += [tensor.flatten().view(torch.uint8).numpy().data, memoryview(padding)]
        self._size = place.end + len(padding)
        return place


class MatrixReader(_Relocator):
    """Gives back the matrices in a mapped file of a writer's bytes, which it never changes.

    The writer must have had the same build of the kernels.
    """

    def __init__(self, contents: memoryview) -> None:
        self._bytes = on_huge_pages(torch.frombuffer(contents, dtype=torch.uint8))

    def matrix(self, place: MatrixPlace) -> Matrix:
        data = self._tensor(place.data)
        bias = self._tensor(place.bias) if place.bias else None
        if not place.parts:
            return Matrix(data, bias, place.outputs, place.inputs)
        structs = data[: 8 * _PART_FIELDS * place.parts].clone()
        fields = structs.numpy().view(np.int64).reshape(place.parts, _PART_FIELDS)
        for columns, distance in (
            (_CODE_POINTERS, self._library_address - place.library_address),
            (_DATA_POINTERS, data.data_ptr() - place.data_address),
        ):
            fields[:, columns] += (fields[:, columns] != 0) * distance
        return RelocatedMatrix(structs, bias, place.outputs, place.inputs, place.parts, data)

    def _tensor(self, place: TensorPlace) -> Tensor:
        data = self._bytes[place.start : place.end]
        return data.view(getattr(torch, place.dtype)).view(place.shape)

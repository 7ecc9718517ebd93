"""Launches RawKernels with checked arguments.

CuPy checks neither the number nor the types of a kernel's arguments, so they are read from its C
signature. A pointer takes a tensor or None. If `long long NAME_stride` follows it, that is filled
in from the tensor's first dimension; otherwise the tensor must be contiguous. A struct of pointers
takes an object with attributes of the same names.
"""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .gpu import Gpu

_KERNEL = re.compile(r'extern "C" __global__ void __launch_bounds__\(\d+\) (\w+)\(([^)]*)\)')
_DECLARATION = re.compile(r"(?:const )?([\w ]+?)(\*?) (\w+)")
_SCALARS = {"int": np.int32, "float": np.float32}
_ELEMENTS = {
    "signed char": torch.int8,
    "int": torch.int32,
    "long long": torch.int64,
    "float": torch.float32,
}

Converter = Callable[[Any], tuple[Any, ...]]


class RawKernel:
    """One compiled kernel. It is called with a grid, a block size and the kernel's arguments."""

    def __init__(self, gpu: Gpu, source: str, name: str, parameters: str, dtype: torch.dtype):
        self._gpu = gpu
        self._source = source
        self._name = name
        self._elements = _ELEMENTS | {"T": dtype}
        self._converters = self._converters_of(parameters.split(","))
        self._function = gpu.load(source, name)
        body = source.partition(f") {name}({parameters})")[2].partition("\n}")[0]
        self._awaits_inputs = "await_inputs();" in body

    def __call__(self, grid: tuple[int, ...], threads: int, *values: object) -> None:
        pairs = zip(self._converters, values, strict=True)
        arguments = tuple([argument for convert, value in pairs for argument in convert(value)])
        if all(grid):  # CuPy would turn a grid of 0 into 1
            gpu = self._gpu
            launch = gpu.launch_early if gpu.overlaps and self._awaits_inputs else gpu.launch
            launch(self._function, grid, threads, arguments)

    def _converters_of(self, declarations: list[str]) -> list[Converter]:
        """Return a converter for each argument that the caller passes, which excludes strides."""
        parsed = [_parse(declaration) for declaration in declarations]
        names = {name for _, _, name in parsed}
        converters = []
        for kind, star, name in parsed:
            if star:
                converters.append(self._pointer(kind, name, f"{name}_stride" in names))
            elif not name.endswith("_stride"):
                converters.append(_scalar(kind) if kind in _SCALARS else self._struct(kind))
        return converters

    def _pointer(self, kind: str, name: str, strided: bool) -> Converter:
        dtype = self._elements[kind]
        device = self._gpu.device

        def convert(tensor: Tensor | None) -> tuple[Any, ...]:
            address = stride = 0
            if tensor is not None:
                dense = tensor.is_contiguous() or (strided and tensor.stride(-1) == 1)
                if tensor.dtype != dtype or tensor.device != device or not dense:
                    raise TypeError(
                        f"{self._name} takes `{name}` as {dtype} on {device}, contiguous"
                        f"{' in each row' if strided else ''}; got {tensor.dtype} on "
                        f"{tensor.device} with strides {tensor.stride()}"
                    )
                address, stride = self._gpu.address(tensor), tensor.stride(0)
            return (np.uint64(address), np.int64(stride)) if strided else (np.uint64(address),)

        return convert

    def _struct(self, kind: str) -> Converter:
        body = self._source.partition(f"struct {kind} {{")[2].partition("}")[0]
        members = [_parse(declaration) for declaration in body.split(";")[:-1]]
        pointers = {name: self._pointer(element, name, False) for element, _, name in members}

        def convert(value: object) -> tuple[Any, ...]:
            addresses = [pointer(getattr(value, name))[0] for name, pointer in pointers.items()]
            # CuPy passes a NumPy array of one element by value.
            return (np.array(addresses, np.uint64).view(f"V{8 * len(addresses)}"),)

        return convert


def load_program(gpu: Gpu, source: str, dtype: torch.dtype) -> dict[str, RawKernel]:
    """Compile `source`, in which `T` stands for `dtype`, and return its kernels by name."""
    found = _KERNEL.findall(source)
    return {name: RawKernel(gpu, source, name, parameters, dtype) for name, parameters in found}


def _parse(declaration: str) -> tuple[str, ...]:
    """Split a C declaration into its type, its star or "", and its name."""
    match = _DECLARATION.fullmatch(declaration.strip())
    assert match, f"cannot read the declaration {declaration!r}"
    return match.groups()


def _scalar(kind: str) -> Converter:
    return lambda value: (_SCALARS[kind](value),)

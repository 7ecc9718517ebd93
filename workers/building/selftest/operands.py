"""Seeded inputs, which are the same for the back end under test and for the reference."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ....kernels.accuracy import exact_in_fp8
from ....kernels.interface import Kernels
from ....kernels.linear import Matrix
from ....kernels.quantised import E4M3, Codes, Factor, Quantised

TOKENS = 19  # no multiple of any tile


@dataclass(frozen=True)
class Launch:
    """One operation with its operands, ready to run."""

    run: Callable[[], None]
    outputs: Sequence[Tensor]  # what `run` writes
    moved_bytes: int  # the least that it must read and write
    flops: int = 0  # counted for matrix products only
    recordable: bool = True
    # The usual size of an output. It is given where a whole row can be small by cancellation.
    usual_size: float = 0.0


class Operands:
    """Makes tensors on a back end's device. `dtype` holds their values without rounding."""

    def __init__(self, kernels: Kernels, dtype: torch.dtype) -> None:
        self.kernels = kernels
        self.generator = torch.Generator().manual_seed(0)
        self._dtype = dtype

    def host(self, *shape: int, scale: float = 1.0) -> Tensor:
        values = torch.randn(shape, generator=self.generator, dtype=torch.float32)
        return values.mul_(scale).to(self._dtype)

    def activations(self, *shape: int) -> Tensor:
        return self.host(*shape).to(self.kernels.device, self.kernels.dtype)

    def inputs(self, rows: int, width: int, like: Codes | None) -> Tensor:
        """Return activations for a weight like this row, which may have them rounded to FP8."""
        values = self.host(rows, width)
        if like and like.activations:
            values = exact_in_fp8(values, like.activations.static_scale)
        return values.to(self.kernels.device, self.kernels.dtype)

    def floats(self, *shape: int) -> Tensor:
        """Return float32 values that are not rounded, so that no two of them tie."""
        values = torch.randn(shape, generator=self.generator, dtype=torch.float32)
        return values.to(self.kernels.device)

    def ints(self, values: Iterable[int]) -> Tensor:
        return torch.tensor(list(values), dtype=torch.int32, device=self.kernels.device)

    def output(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Return a tensor whose values fail the check unless the operation overwrites them."""
        dtype = dtype or self.kernels.dtype
        unwritten = torch.nan if dtype.is_floating_point else -7
        return torch.full(shape, unwritten, dtype=dtype, device=self.kernels.device)

    def matrix(self, outputs: int, inputs: int, like: Codes | None = None) -> Matrix:
        """Pack a random weight, in the format and with the scales of the row `like` if given."""
        if like is None:
            return self.kernels.pack(self.host(outputs, inputs, scale=inputs**-0.5))
        codes = torch.randint(
            len(like.table), (outputs, inputs), generator=self.generator, dtype=torch.uint8
        )
        if like.table == E4M3:
            codes[codes % 128 == 127] = 0  # These are NaN, which no weight is.

        def read(rows: Tensor) -> Codes:
            def repeated(factors: tuple[Factor, ...]) -> tuple[Factor, ...]:
                return tuple(replace(f, values=f.values.repeat(len(rows), 1)) for f in factors)

            scales = repeated(like.scales)
            return replace(like, codes=codes[rows], scales=scales, offsets=repeated(like.offsets))

        return self.kernels.pack(Quantised.of(read, outputs, inputs))


def size_of(*tensors: Tensor) -> int:
    return sum(tensor.nbytes for tensor in tensors)

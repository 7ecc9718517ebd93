"""Reads the quantised formats of safetensors checkpoints.

A layer's format is told by the name and type of the tensor that holds its codes.
"""

from collections.abc import Callable

import torch

from .....kernels.quantised import Weight
from . import floats, integers
from .stored import StoredLinear

_BY_TENSOR: dict[tuple[str, torch.dtype], Callable[[StoredLinear], Weight]] = {
    ("weight", torch.float8_e4m3fn): floats.bytes_times_scales,
    ("weight", torch.int8): floats.bytes_times_scales,
    ("weight", torch.uint8): floats.fp4,
    ("weight_packed", torch.uint8): floats.fp4,
    ("weight_blocks", torch.uint8): floats.fp4_blocks,
    ("weight_packed", torch.int32): integers.compressed_tensors,
    ("qweight", torch.int32): integers.awq_or_gptq,
}
# The names that a tensor of codes may have.
CODES = tuple(dict.fromkeys(name for name, _ in _BY_TENSOR))


def read_quantised(stored: StoredLinear) -> Weight | None:
    """Return the layer's quantised weight, or None if it is in no quantised format."""
    for name in CODES:
        if (codes := stored.find(name)) is not None:
            decode = _BY_TENSOR.get((name, codes.dtype))
            return decode(stored) if decode else None
    return None

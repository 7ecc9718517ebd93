"""A stored tensor as a weight. Floats are read at once, and codes a few rows at a time."""

from dataclasses import replace
from math import prod

import numpy as np
import torch
from torch import Tensor

from .....kernels.quantised import Codes, Quantised, Weight
from ...checkpoint import ModelError
from ...checkpoint.gguf.file import StoredTensor
from .blocks import FLOATS, decode


def read_rows(tensor: StoredTensor, columns: Tensor | None = None) -> Weight:
    """Every dimension but the last counts as rows. `columns` lists the stored ones in order."""
    count = prod(tensor.shape[:-1])
    if tensor.type in FLOATS:
        floats = torch.frombuffer(tensor.rows(0, count), dtype=FLOATS[tensor.type]).view(count, -1)
        return floats if columns is None else floats[:, columns]
    order = None if columns is None else columns.argsort()  # blocks cannot move, so inputs do

    def read(rows: Tensor) -> Codes:
        wanted = rows.numpy()
        low, high = int(wanted.min()), int(wanted.max()) + 1
        data = np.frombuffer(tensor.rows(low, high - low), np.uint8).reshape(high - low, -1)
        codes = decode(tensor.type, torch.from_numpy(data[wanted - low]))
        if not all(each.values.float().isfinite().all() for each in codes.scales + codes.offsets):
            raise ModelError(
                f"{tensor.part.name} is damaged: {tensor.name} has scales that are not finite"
            )
        return replace(codes, order=order)

    return Quantised.of(read, count, tensor.shape[-1])

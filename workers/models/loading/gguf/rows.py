"""A stored tensor as a weight. Only the rows that are used get read, a few at a time."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import cast

import numpy as np
import torch
from torch import Tensor

from .....kernels.quantised import Codes, Quantised, Weight, concatenate
from ...checkpoint import ModelError
from ...checkpoint.gguf.file import StoredTensor
from ..source import Rows
from .blocks import FLOATS, decode


def read_rows(tensor: StoredTensor, columns: Tensor | None = None) -> Quantised:
    """Every dimension but the last counts as rows. `columns` lists the stored ones in order."""
    order = None if columns is None else columns.argsort()  # blocks cannot move, so inputs do

    def read(rows: Tensor) -> Codes | Tensor:
        data = _bytes(tensor, rows.numpy())
        if tensor.type in FLOATS:
            return data.view(FLOATS[tensor.type])[:, slice(None) if columns is None else columns]
        codes = decode(tensor.type, data)
        if not all(each.values.float().isfinite().all() for each in codes.scales + codes.offsets):
            raise ModelError(
                f"{tensor.part.name} is damaged: {tensor.name} has scales that are not finite"
            )
        return replace(codes, order=order)

    return Quantised.of(read, prod(tensor.shape[:-1]), tensor.shape[-1])


def select(weights: Sequence[Quantised], rows: Rows = None) -> Weight:
    """Their outputs in order, or only `rows` of those. If all are floats, they are read now."""
    own = cast(Quantised, concatenate(weights, rows))
    if any(isinstance(part.sample, Codes) for weight in weights for part in weight.parts):
        return own
    pieces = [piece for part in own.parts for _, piece in part.pieces(own.inputs)]
    return torch.cat(cast(list[Tensor], pieces))


def _bytes(tensor: StoredTensor, rows: np.ndarray) -> Tensor:
    distinct, places = np.unique(rows, return_inverse=True)
    runs = np.split(distinct, np.flatnonzero(np.diff(distinct) > 1) + 1)
    data = np.concatenate([np.frombuffer(tensor.rows(int(r[0]), len(r)), np.uint8) for r in runs])
    return torch.from_numpy(data.reshape(len(distinct), -1)[places])

"""Reads a GGUF tensor as a weight. Only the rows that are used are read, a few at a time."""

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
    """Return a weight that reads the tensor's rows on demand.

    Every dimension but the last counts as rows. `columns` gives each original column's index in the
    file.
    """
    # Quantised blocks cannot be reordered, so the layer's inputs are reordered instead.
    order = None if columns is None else columns.argsort()

    def read(rows: Tensor) -> Codes | Tensor:
        data = _bytes(tensor, rows.numpy())
        if tensor.type in FLOATS:
            values = data.view(FLOATS[tensor.type])
            return values if columns is None else values[:, columns]
        codes = decode(tensor.type, data)
        if not all(
            factor.values.float().isfinite().all() for factor in codes.scales + codes.offsets
        ):
            raise ModelError(
                f"{tensor.part.name} is damaged: {tensor.name} has scales that are not finite"
            )
        return replace(codes, order=order)

    return Quantised.of(read, prod(tensor.shape[:-1]), tensor.shape[-1])


def select(weights: Sequence[Quantised], rows: Rows = None) -> Weight:
    """Concatenate the weights' rows, and keep only `rows` of them if given.

    If none is quantised, the result is read at once, as a tensor.
    """
    selected = cast(Quantised, concatenate(weights, rows))
    if any(isinstance(part.sample, Codes) for weight in weights for part in weight.parts):
        return selected
    pieces = [piece for part in selected.parts for _, piece in part.pieces(selected.inputs)]
    return torch.cat(cast(list[Tensor], pieces))


def _bytes(tensor: StoredTensor, rows: np.ndarray) -> Tensor:
    """Return the bytes of these rows as `[rows, bytes]`, with one read for each consecutive run."""
    distinct, inverse = np.unique(rows, return_inverse=True)
    runs = np.split(distinct, np.flatnonzero(np.diff(distinct) > 1) + 1)
    data = np.concatenate(
        [np.frombuffer(tensor.rows(int(run[0]), len(run)), np.uint8) for run in runs]
    )
    return torch.from_numpy(data.reshape(len(distinct), -1)[inverse])

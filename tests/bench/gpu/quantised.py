"""The quantised weights' part of the GPU benchmark: a matmul in each kind of layout."""

from dataclasses import replace
from functools import partial

import torch

from support.quantised import random_quantised

_COPIES = 4  # so that no launch finds its weights in the card's L2


def quantised_matrices(kernels, outputs, inputs, formats):
    """Return {format: copies of one random matrix}."""
    packed = {name: kernels.pack(random_quantised(name, outputs, inputs)) for name in formats}
    return {
        name: [replace(matrix, data=matrix.data.clone()) for _ in range(_COPIES)]
        for name, matrix in packed.items()
    }


def matmul(kernels, matrices, out):
    """Return a linear layer's row for `operations` in steps.py."""
    [first, *_], rows = matrices, len(out)
    x = torch.randn(rows, first.inputs, dtype=kernels.dtype, device=kernels.device)
    launches = [partial(kernels.linear, x, matrix, out) for matrix in matrices]
    moved = first.data.nbytes + x.nbytes + out.nbytes
    return launches, moved, 2 * first.outputs * first.inputs * rows

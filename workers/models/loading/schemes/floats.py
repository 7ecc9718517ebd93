"""Reads FP8, int8 and FP4 weights, each of which is its code's value times a scale."""

import math

import torch
from torch import Tensor

from .....kernels.quantised import (
    E2M1_DOUBLED,
    E4M3,
    INT8,
    Codes,
    Factor,
    Fp8Activations,
    Quantised,
)
from .stored import StoredLinear, unpacked

_MX_GROUP = 32


def bytes_times_scales(stored: StoredLinear) -> Quantised:
    """Read FP8 or int8, with one scale for the tensor, or for each row, group or block.

    Despite its name, `weight_scale_inv` multiplies too.
    """
    outputs = stored.outputs
    inputs = stored.inputs
    weight = stored.tensor("weight", shape=(outputs, inputs))
    scales = _as_grid(stored.scales("weight_scale", "weight_scale_inv"))
    block_rows = stored.group_size(outputs, len(scales))
    group_size = stored.group_size(inputs, scales.shape[1])
    table = INT8 if weight.dtype == torch.int8 else E4M3
    zeros = stored.find("weight_zero_point")
    if zeros is not None:
        zeros = zeros.float().to(torch.int8).reshape(scales.shape) if zeros.float().any() else None
    groups = stored.find("weight_g_idx")
    if groups is not None and groups.diff().lt(0).any():
        raise stored.error("has weight_g_idx, which is supported only on packed integers")
    activations = _activations(stored) if table == E4M3 else None

    def read(rows: Tensor) -> Codes:
        scale = Factor(scales[rows // block_rows], group_size)
        offsets = () if zeros is None else (Factor(zeros[rows // block_rows], group_size), scale)
        return Codes(weight.view(torch.uint8)[rows], table, (scale,), offsets, None, activations)

    return Quantised.of(read, outputs, inputs)


def _activations(stored: StoredLinear) -> Fp8Activations | None:
    """Return how an FP8 layer's inputs are meant to be rounded, or None if they are not."""
    if not (stored.declared and stored.declared.fp8_inputs):
        return None
    scale = stored.find("input_scale")
    if scale is None or scale.numel() != 1 or not 0 < float(scale) < math.inf:
        return Fp8Activations()
    return Fp8Activations(float(scale))


def fp4(stored: StoredLinear) -> Quantised:
    """Read NVFP4 or MXFP4. compressed-tensors stores NVFP4's global scale as its inverse."""
    codes = stored.tensor("weight_packed", "weight", shape=(stored.outputs, stored.inputs // 2))
    scales = stored.scales("weight_scale")
    if scales.dtype == torch.float8_e8m0fnu:
        global_scale = 1.0
    elif stored.find("weight_global_scale") is not None:
        global_scale = 1 / stored.scales("weight_global_scale").float().item()
    else:
        global_scale = stored.scales("weight_scale_2").float().item()
    return _fp4(stored, codes, scales, global_scale)


def fp4_blocks(stored: StoredLinear) -> Quantised:
    """Read MXFP4 as gpt-oss stores it."""
    groups = stored.outputs, stored.inputs // _MX_GROUP
    codes = stored.tensor("weight_blocks", shape=(*groups, _MX_GROUP // 2)).flatten(1)
    return _fp4(stored, codes, stored.scales("weight_scales", shape=groups), 1.0)


def _fp4(stored: StoredLinear, codes: Tensor, scales: Tensor, global_scale: float) -> Quantised:
    outputs = stored.outputs
    inputs = stored.inputs
    if scales.shape not in ((outputs, inputs // 16), (outputs, inputs // _MX_GROUP)):
        raise stored.error(
            f"has scales of the shape {tuple(scales.shape)}, not for 16 or 32 inputs"
        )
    group_size = inputs // scales.shape[1]

    def read(rows: Tensor) -> Codes:
        # The table holds each value doubled, so that all are integers.
        halved = Factor(torch.full((len(rows), 1), global_scale / 2), inputs)
        return Codes(
            unpacked(codes[rows], 4), E2M1_DOUBLED, (Factor(scales[rows], group_size), halved)
        )

    return Quantised.of(read, outputs, inputs)


def _as_grid(scales: Tensor) -> Tensor:
    """Return the scales as `[row blocks, column blocks]`. ModelOpt adds dimensions of one."""
    return scales.reshape(len(scales) if scales.ndim else 1, -1)

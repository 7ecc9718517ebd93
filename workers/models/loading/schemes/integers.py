"""Reads integers packed in 32-bit words. A weight is (code - zero point) * scale."""

from collections.abc import Callable

import torch
from torch import Tensor

from .....kernels.quantised import Codes, Factor, Quantised, counting
from .stored import StoredLinear, unpacked

_AWQ_NIBBLES = torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])  # where each of 8 outputs lies in its word


def awq_or_gptq(stored: StoredLinear) -> Quantised:
    """Read a layer that has a `qweight`. Only the config tells AWQ from GPTQ."""
    method = stored.declared.method if stored.declared else None
    if stored.declared is None or method not in ("awq", "gptq", "gptq_v2"):
        raise stored.error("has a qweight, but the config declares neither AWQ nor GPTQ")
    bits = stored.declared.schemes[0].bits
    outputs = stored.outputs
    scales = stored.scales("scales")
    zeros = unpacked(stored.tensor("qzeros", shape=(len(scales), _words(outputs, bits))), bits)
    if method == "awq":
        return _awq(stored, scales.T, zeros.T)
    words = stored.tensor("qweight", shape=(_words(stored.inputs, bits), outputs))
    if method == "gptq":  # the first version of the format stores each zero point minus one
        zeros = (zeros + 1) & (2**bits - 1)
    return _grouped(stored, lambda rows: unpacked(words[:, rows].T, bits), bits, scales.T, zeros.T)


def _awq(stored: StoredLinear, scales: Tensor, zeros: Tensor) -> Quantised:
    words = stored.tensor("qweight", shape=(stored.inputs, _words(stored.outputs, 4)))
    outputs = torch.arange(stored.outputs)
    nibbles = outputs - outputs % 8 + _AWQ_NIBBLES[outputs % 8]

    def codes(rows: Tensor) -> Tensor:
        shifts = (nibbles[rows] % 8 * 4).int()
        return (words[:, rows // 8] >> shifts & 15).to(torch.uint8).T

    return _grouped(stored, codes, 4, scales, zeros[nibbles])


def compressed_tensors(stored: StoredLinear) -> Quantised:
    """Read compressed-tensors' integers, whose signed values are stored plus half their range."""
    outputs = stored.outputs
    inputs = stored.inputs
    bits = 8 if stored.tensor("weight_packed").shape[-1] == _words(inputs, 8) else 4
    words = stored.tensor("weight_packed", shape=(outputs, _words(inputs, bits)))
    scales = stored.scales("weight_scale")
    zeros = stored.find("weight_zero_point")
    scales = scales.expand(outputs, 1) if scales.numel() == 1 else scales
    if zeros is None:
        zeros = torch.full(scales.shape, 2 ** (bits - 1))
    elif zeros.dtype == torch.int32:
        zeros = unpacked(zeros.T, bits).T
    else:
        zeros = (zeros.int() + 2 ** (bits - 1)).expand(scales.shape)
    return _grouped(stored, lambda rows: unpacked(words[rows], bits), bits, scales, zeros)


def _grouped(
    stored: StoredLinear,
    codes: Callable[[Tensor], Tensor],
    bits: int,
    scales: Tensor,
    zeros: Tensor,
) -> Quantised:
    """Return a weight with a scale and a zero point for each group of inputs.

    `scales` and `zeros` are `[outputs, groups]`. `codes` unpacks the given rows. Packing may have
    padded both the zero points and the codes.
    """
    outputs = stored.outputs
    inputs = stored.inputs
    centre = 2 ** (bits - 1)
    if scales.ndim != 2 or len(scales) != outputs or zeros[:outputs].shape != scales.shape:
        raise stored.error(f"lacks a scale and a zero point for each of its {outputs} outputs")
    group_size = stored.group_size(inputs, scales.shape[1])
    order = _activation_order(stored, group_size)
    shifts = (zeros[:outputs].int() - centre).to(torch.int8)
    symmetric = not shifts.any()
    table = counting(bits, centre)

    def read(rows: Tensor) -> Codes:
        row_codes = codes(rows)[:, :inputs]
        scale = Factor(scales[rows], group_size)
        offsets = () if symmetric else (Factor(shifts[rows], group_size), scale)
        return Codes(
            row_codes if order is None else row_codes[:, order], table, (scale,), offsets, order
        )

    return Quantised.of(read, outputs, inputs)


def _activation_order(stored: StoredLinear, group_size: int) -> Tensor | None:
    """Return the order of the inputs that makes each group consecutive, or None if each is."""
    name = "g_idx" if stored.find("g_idx") is not None else "weight_g_idx"
    groups = stored.find(name)
    usual = torch.arange(stored.inputs) // group_size
    if groups is None or groups.lt(0).all() or torch.equal(groups.long(), usual):
        return None
    ordered, order = groups.long().sort(stable=True)
    if not torch.equal(ordered, usual):
        raise stored.error(f"has a {name} that does not put {group_size} inputs in each group")
    return order


def _words(count: int, bits: int) -> int:
    """Return how many 32-bit words hold `count` codes."""
    return -(-count * bits // 32)

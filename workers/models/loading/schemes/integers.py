"""Integers packed in 32-bit words: a weight is its code less a zero point, times a scale."""

from collections.abc import Callable

import torch
from torch import Tensor

from .....kernels.quantised import Codes, Factor, Quantised, counting
from .stored import StoredLinear, unpacked

_AWQ_NIBBLES = torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])  # of each output, within its word


def awq_or_gptq(stored: StoredLinear) -> Quantised:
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
    zeros = (zeros + (method == "gptq")) & (2**bits - 1)  # the first version stores one less
    return _grouped(stored, lambda rows: unpacked(words[:, rows].T, bits), bits, scales.T, zeros.T)


def _awq(stored: StoredLinear, scales: Tensor, zeros: Tensor) -> Quantised:
    words = stored.tensor("qweight", shape=(stored.inputs, _words(stored.outputs, 4)))
    outputs = torch.arange(stored.outputs)
    places = outputs - outputs % 8 + _AWQ_NIBBLES[outputs % 8]

    def codes(rows: Tensor) -> Tensor:
        shifts = (places[rows] % 8 * 4).int()
        return (words[:, rows // 8] >> shifts & 15).to(torch.uint8).T

    return _grouped(stored, codes, 4, scales, zeros[places])


def compressed_tensors(stored: StoredLinear) -> Quantised:
    """Codes and zero points are signed, and stored plus half their range."""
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
    """`scales` and `zeros` are [outputs, groups]. Packing may have padded `zeros` and `codes`."""
    outputs = stored.outputs
    inputs = stored.inputs
    centre = 2 ** (bits - 1)
    if scales.ndim != 2 or len(scales) != outputs or zeros[:outputs].shape != scales.shape:
        raise stored.error(f"lacks a scale and a zero point for each of its {outputs} outputs")
    span = stored.span(inputs, scales.shape[1])
    order = _act_order(stored, span)
    shifts = (zeros[:outputs].int() - centre).to(torch.int8)
    symmetric = not shifts.any()
    table = counting(bits, centre)

    def read(rows: Tensor) -> Codes:
        own = codes(rows)[:, :inputs]
        scale = Factor(scales[rows], span)
        offsets = () if symmetric else (Factor(shifts[rows], span), scale)
        return Codes(own if order is None else own[:, order], table, (scale,), offsets, order)

    return Quantised.of(read, outputs, inputs)


def _act_order(stored: StoredLinear, span: int) -> Tensor | None:
    """The order of the inputs in which each group is a run, if that is not their own."""
    name = "g_idx" if stored.find("g_idx") is not None else "weight_g_idx"
    groups = stored.find(name)
    usual = torch.arange(stored.inputs) // span
    if groups is None or groups.lt(0).all() or torch.equal(groups.long(), usual):
        return None
    ordered, order = groups.long().sort(stable=True)
    if not torch.equal(ordered, usual):
        raise stored.error(f"has a {name} that does not put {span} inputs in each group")
    return order


def _words(count: int, bits: int) -> int:
    return -(-count * bits // 32)

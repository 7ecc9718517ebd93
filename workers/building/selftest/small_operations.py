"""The launches to check for the small operations that only some families use."""

from functools import partial

import torch

from ....kernels.interface import AttentionWindow, HeadNorms, Heads, Rotation
from .operands import TOKENS, Launch, Operands, size_of


def layer_norm(make: Operands, width: int) -> Launch:
    x = make.activations(TOKENS, width)
    residual = make.activations(TOKENS, width)
    weight, bias = make.floats(2, width)
    out = make.output(TOKENS, width)
    run = partial(make.kernels.layer_norm, x, weight, bias, 1e-6, out, residual)
    return Launch(run, [out], 3 * x.nbytes)


def gated_norm(make: Operands, heads: int, size: int, gate_first: bool) -> Launch:
    x = make.activations(TOKENS, heads * size)
    gates = make.activations(TOKENS, heads * size)
    weight = make.floats(heads * size)
    run = partial(make.kernels.gated_norm, x, gates, weight, size, 1e-6, gate_first)
    return Launch(run, [x], 3 * x.nbytes)


def head_norms(make: Operands, heads: Heads) -> Launch:
    """Norm the queries and keys, with no rotation and no cache."""
    qkv = make.activations(TOKENS, heads.width)
    query_weight, key_weight = make.floats(2, heads.size)
    norms = HeadNorms(query_weight, key_weight, eps=1e-6)
    positions = make.ints(range(TOKENS))
    arguments = qkv, heads, positions, Rotation(None), None, None, norms
    return Launch(partial(make.kernels.rotate_and_store, *arguments), [qkv], 2 * qkv.nbytes)


def add_scaled(make: Operands, width: int) -> Launch:
    x, y = make.activations(2, TOKENS, width)
    out = make.output(TOKENS, width)
    return Launch(partial(make.kernels.add_scaled, x, 0.5, out, y, -2.0), [out], 3 * out.nbytes)


def add_routed(make: Operands, width: int) -> Launch:
    shared, routed = make.activations(2, TOKENS, width)
    run = partial(make.kernels.add_routed, shared, make.activations(TOKENS, 1), routed)
    return Launch(run, [shared], 3 * shared.nbytes)


def soft_cap(make: Operands, vocabulary: int) -> Launch:
    logits = 20 * make.floats(4, vocabulary)
    return Launch(partial(make.kernels.soft_cap, logits, 30.0), [logits], 2 * logits.nbytes)


def gate_heads(make: Operands, heads: Heads) -> Launch:
    """Copy the first half of each head, and gate it by the second."""
    values, gates = make.activations(TOKENS, heads.queries, 2 * heads.size).chunk(2, 2)
    out = make.output(*values.shape)

    def run() -> None:
        make.kernels.copy_heads(values, out)
        make.kernels.gate_heads(gates, out)

    return Launch(run, [out], 3 * out.nbytes)


def linear_heads(make: Operands, heads: int, outputs: int, inputs: int) -> Launch:
    kernels = make.kernels
    matrices = kernels.stack((make.matrix(outputs, inputs) for _ in range(heads)), heads)
    x = make.activations(TOKENS, heads, inputs)
    out = make.output(TOKENS, heads, outputs)
    moved = size_of(x, out) + heads * outputs * inputs * kernels.weight_dtype.itemsize
    run = partial(kernels.linear_heads, x, matrices, out)
    return Launch(run, [out], moved, 2 * out.numel() * inputs)


def segment_attention(make: Operands, heads: Heads, window: AttentionWindow) -> Launch:
    lengths = torch.tensor([150, 1, 70])
    qkv = make.activations(int(lengths.sum()), heads.width)
    out = make.output(len(qkv), heads.queries * heads.size)
    starts = make.ints([0, *lengths.cumsum(0).tolist()])
    run = partial(make.kernels.segment_attention, qkv, heads, heads.size**-0.5, starts, out, window)
    flops = 4 * int(lengths.square().sum()) * out.shape[1]
    return Launch(run, [out], size_of(qkv, out), flops)

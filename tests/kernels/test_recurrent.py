"""Recurrent kernels against the reference, and their bits however a sequence is cut."""

import pytest
import torch

from prefixserve.kernels.cuda.backend import CudaKernels
from prefixserve.kernels.recurrent import (
    Recurrence,
)
from support.backends import CUDA, ON_GPU, assert_close, backend
from support.recurrent import Chunk, Layer

# A whole panel and a part of one on the CPU; teams with and without packs on CUDA.
DELTA, MAMBA2 = Recurrence("delta", 1, 2, 36, 67, 4), Recurrence("mamba2", 2, 4, 7, 9, 3)
both_rules = pytest.mark.parametrize("shape", [DELTA, MAMBA2], ids=["delta", "mamba2"])


@both_rules
def test_outputs_match_the_reference(kernels, reference, shape):
    outputs = []
    for layer in (Layer(kernels, shape), Layer(reference, shape, kernels.dtype)):
        first = layer.step(Chunk(range(35), saves={34: 2}), Chunk(range(9, 10), saves={9: 0}))
        second = layer.step(Chunk(range(35, 38), 2), Chunk(range(3), 0), padding=2)
        outputs.append(torch.cat([*first, *second]))
    assert_close(*outputs)


@both_rules
def test_no_bit_depends_on_cuts_forks_snapshots_or_drafts(sampler, shape):
    layer = Layer(sampler, shape)
    [whole] = layer.step(Chunk(range(14), saves={9: 5, 13: 4}))

    def assert_continues(*chunks, padding=0):
        for chunk, out in zip(chunks, layer.step(*chunks, padding=padding), strict=True):
            right = [at for at in chunk.tokens if at < len(whole)]
            assert torch.equal(out[: len(right)], whole[right])

    assert_continues(Chunk(range(1), saves={0: 0}), padding=1)
    # In place, and then a snapshot that needs tokens from the state just overwritten.
    assert_continues(Chunk(range(1, 3), 0, saves={1: 0, 2: 1}))
    assert_continues(Chunk(range(2, 6), 0), Chunk(range(3, 5), 1), Chunk(range(3, 7), 1, {6: 2}))
    # Token 7 is sure. The drafts 8 and 9 are right, and 30 and 31 are not.
    assert_continues(Chunk([7, 8, 9, 30, 31], 2, {7: 2}, {8: 3, 9: 0, 30: 1, 31: 2}))
    assert_continues(
        Chunk(range(10, 14), 2, {13: 0}, replays=(3, 0)),
        Chunk(range(9, 12), 2, {9: 1}, replays=(3,)),
    )
    for slot, expected in [(0, 4), (1, 5)]:
        assert torch.equal(layer.state(slot), layer.state(expected))


def test_a_long_chunk_is_convolved_in_parallel_to_the_same_bits():
    usual = backend(f"{CUDA}-bfloat16")
    layer = Layer(CudaKernels(usual.dtype, usual.gpu, batch_invariant=True), MAMBA2, tokens=80)
    layer.step(Chunk(range(3), saves={1: 1, 2: 0}))
    layer.step(Chunk([2], 1, logs={2: 3}))
    # Spans begin at tokens 34 and 66, and the state is saved over the chunk's own source.
    long = Chunk(range(3, 80), 1, {35: 2, 78: 1}, {79: 0}, replays=(3,))
    _, whole, _ = layer.step(Chunk(range(5)), long, Chunk(range(33)), padding=2)
    parts = [
        layer.step(Chunk(tokens, source, {tokens[-1]: target}))[0]
        for tokens, source, target in [
            (range(3, 20), 0, 0),
            (range(20, 36), 0, 3),
            (range(36, 60), 3, 4),
            (range(60, 79), 4, 4),
        ]
    ]
    assert torch.equal(whole[:-1], torch.cat(parts))
    for slot, expected in [(2, 3), (1, 4)]:
        assert torch.equal(layer.state(slot), layer.state(expected))


@pytest.mark.parametrize(
    "shape",
    [Recurrence("delta", 16, 32, 128, 128, 4), Recurrence("mamba2", 2, 8, 256, 64, 4)]
    if ON_GPU
    else [Recurrence("delta", 1, 2, 20, 9, 4), MAMBA2],
    ids=["delta", "mamba2"],
)
def test_a_scan_by_chunks_saves_its_state_at_any_token(reference, shape):
    kernels, outputs = backend(f"{CUDA}-bfloat16"), []
    for each in (kernels, reference):
        layer = Layer(each, shape, kernels.dtype, tokens=150)
        layer.step(Chunk(range(2), saves={0: 1, 1: 0}), Chunk(range(1), logs={0: 2}))
        first = layer.step(
            Chunk(range(2, 5)),
            Chunk(range(2, 150), 0, {17: 2, 18: 3, 65: 4, 147: 0}, {148: 0, 149: 1}),
            Chunk(range(64), 1, replays=(2,)),  # It has replays, so it goes token by token.
            Chunk(range(70), saves={69: 5}),
            padding=2,
        )
        resumed = [Chunk(range(8, 10), slot) for slot in (2, 3, 4, 5)]
        second = layer.step(*resumed, Chunk(range(8, 10), 0, replays=(0, 1)))
        outputs.append([*first, *second])
    for ours, expected in zip(*outputs, strict=True):
        assert_close(ours, expected)


def test_only_the_slots_and_rows_named_are_written(kernels):
    layer = Layer(kernels, MAMBA2)
    layer.step(Chunk(range(3), saves={1: 4}, logs={2: 1}), padding=3)
    for stored, written in [(layer.memory.slots, [4]), (layer.memory.log, [1])]:
        assert stored.isfinite().any(1).nonzero().flatten().tolist() == written


@pytest.mark.parametrize(
    "shape",
    [Recurrence("delta", 2, 6, 128, 128, 4), Recurrence("mamba2", 1, 10, 256, 64, 4)],
    ids=["qwen3_5", "nemotron_h"],
)
def test_heads_of_real_sizes_match_the_reference(kernels, reference, shape):
    if kernels.name == "cuda" and not ON_GPU:
        pytest.skip("too slow to emulate")
    outputs = []
    for layer in (Layer(kernels, shape), Layer(reference, shape, kernels.dtype)):
        layer.weights.filters.div_(8)  # Otherwise the token with a huge step overflows float16.
        first = layer.step(Chunk(range(18), saves={17: 0}), Chunk(range(1), saves={0: 1}))
        outputs.append(torch.cat([*first, *layer.step(Chunk([18], 0), Chunk([1], 1))]))
    assert_close(*outputs)


@pytest.mark.parametrize("gate_first", [False, True])
@pytest.mark.parametrize(("runs", "size"), [(3, 21), (1, 1100)])
def test_gated_norm_matches_the_reference(kernels, reference, runs, size, gate_first):
    both = (3 * torch.randn(2, 2 * runs * size)).to(kernels.dtype)
    weight, outputs = torch.randn(runs * size), []
    for each in (kernels, reference):
        x, gates = both.to(each.device, each.dtype, copy=True).chunk(2, 1)
        each.gated_norm(x, gates, weight.to(each.device), size, 0.1, gate_first)
        outputs.append(x)
    assert_close(*outputs)

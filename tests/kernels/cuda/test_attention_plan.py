"""How a step's attention is shared among programs, read from the plans that the device writes."""

import random
from collections import Counter
from itertools import accumulate

import pytest
import torch

from prefixserve.kernels.cuda.attention.plan import plan_pieces
from prefixserve.kernels.interface import PagedKV
from support.emulator import emulated_kernels
from support.gpu_launches import LLAMA_8B

GROUP = LLAMA_8B.queries // LLAMA_8B.kv


def plans(seqs, invariant=False, processors=132):
    """For (count, length) seqs: {a tile's height: {(seq, first row): its pieces}}."""
    kernels = emulated_kernels(torch.float16, None, invariant, processors=processors)
    launch, found, (counts, lengths) = kernels.gpu.launch_triton, {}, zip(*seqs, strict=True)

    def only_plan(kernel, grid, *values, **fixed):
        if kernel is plan_pieces:
            launch(kernel, grid, *values, **fixed)
        elif kernel.__name__ == "attend_pages":
            busy = [row for row in values[0].tolist() if row[0]]
            found[fixed["ROWS"]] = Counter((row[6], row[2]) for row in busy)
            assert all(row[1] < row[0] == found[fixed["ROWS"]][row[6], row[2]] for row in busy)
            assert len({tuple(row[:7]) for row in busy}) == len(busy)

    kernels.gpu.launch_triton, ints = only_plan, torch.IntTensor
    numbers = ints(range(len(seqs)))  # as table starts, they name each row's seq
    pages = PagedKV(
        ints([0, *accumulate(counts)]), ints(lengths), numbers, *[numbers] * 2, 16, None
    )
    qkv = torch.empty(sum(counts), LLAMA_8B.width, dtype=kernels.dtype)
    kernels.paged_attention(qkv, LLAMA_8B, 1.0, qkv, pages, qkv)
    return found


@pytest.mark.parametrize("invariant", [False, True])
def test_one_long_context_in_a_full_batch_is_cut_and_the_others_are_not(invariant):
    [pieces] = plans([(1, 400)] * 40 + [(1, 65_536)] + [(1, 400)] * 23, invariant).values()
    assert pieces.pop((40, 0)) >= 16
    assert list(pieces.values()) == [1] * 63


def test_a_mixed_step_gives_prefills_wide_tiles_and_the_rest_narrow_ones():
    found = plans([(1, 900), (64, 64), (5, 900), (0, 0), (9, 2000)])
    assert {height: set(tiles) for height, tiles in found.items()} == {
        64: {(1, 0), (1, 64), (1, 128), (1, 192), (4, 0)},
        16: {(0, 0), (2, 0), (2, 16)},
    }


def test_a_prefill_that_gives_every_sm_a_tall_tile_takes_tall_tiles():
    found = plans([(256, 256)], processors=8)
    assert min(found) >= 128


@pytest.mark.parametrize("seed", range(6))
def test_every_row_of_any_step_is_in_exactly_one_tile(seed):
    rng = random.Random(seed)
    counts = rng.choices([0, 1, 5, 8, 9, 70], [2, 20, 3, 1, 1, 1], k=rng.choice([2, 30, 270]))
    seqs = [(n, n and n + rng.choice([0, 100, 3000, 90_000])) for n in [*counts, 1]]
    rows = [
        (seq, row)
        for height, tiles in plans(seqs, seed % 2 == 1, rng.choice([1, 132])).items()
        for seq, first in tiles
        for row in range(first, min(first + height, seqs[seq][0] * GROUP))
    ]
    assert sorted(rows) == [(at, r) for at, (n, _) in enumerate(seqs) for r in range(n * GROUP)]

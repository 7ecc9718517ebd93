"""The operations that drafting heads add, on every back end."""

import math
from dataclasses import replace

import pytest
import torch

from prefixserve.kernels.interface import Heads, PagedKV, Rotation
from support.backends import CUDA, ON_GPU, assert_close, backend
from support.paged import PagedSequences, random_qkv

BACKENDS = [CUDA] if ON_GPU else ["cpu", "reference", CUDA]


class _SkippingFirst(PagedSequences):
    def _pages(self, spans, padding):
        return replace(super()._pages(spans, padding), first=1)


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("heads", [Heads(4, 2, 32), Heads(2, 1, 48, latent=32)], ids=str)
@pytest.mark.parametrize("window", [None, 20])
def test_attention_that_skips_position_0_equals_attention_over_the_rest(name, heads, window):
    torch.manual_seed(0)
    sequences = [random_qkv(length, heads) for length in (37, 3)]
    skipping = _SkippingFirst(backend(name), heads, sequences, window=window)
    without = PagedSequences(backend("reference"), heads, [x[1:] for x in sequences], window=window)
    skipping.rotation = without.rotation = Rotation(None)

    prompts = skipping.feed([36, 2]).cpu()
    assert prompts.isfinite().all()
    assert_close(torch.cat([prompts[1:36], prompts[37:]]), without.feed([35, 1]))
    assert_close(skipping.feed([1, 1]), without.feed([1, 1]))


@pytest.mark.parametrize("name", BACKENDS)
def test_each_token_gets_the_features_before_it_across_chunks_and_blocks(name):
    kernels = backend(name)
    tables = [[5, 2, 7], [1, 6, 3]]
    tails = torch.full((8, 12), math.nan, device=kernels.device)[:, :4]
    fed = [0, 0]

    def ints(values):
        return torch.tensor(values, dtype=torch.int32, device=kernels.device)

    def features_of(labels):
        return ints(labels).float()[:, None].repeat(1, 4)

    for counts in [(16, 1), (3, 20), (1, 11), (14, 1)]:
        spans = [range(at, at + count) for at, count in zip(fed, counts, strict=True)]
        fed = [span.stop for span in spans]
        labels = [100 * seq + at + 1 for seq, span in enumerate(spans) for at in span]
        slots = [16 * tables[seq][at // 16] + at % 16 for seq in (0, 1) for at in spans[seq]]
        total = sum(counts)
        pages = PagedKV(
            ints([0, counts[0], total, total]), ints([*fed, 0]), ints([0, 3, 0]),
            ints(tables).flatten(), ints([*slots, -1, -1]), 16, None,
        )  # fmt: skip
        out = features_of([0] * (total + 2))
        kernels.shift_features(features_of([*labels, -7, -7]), tails, pages, out)

        before = [0 if label % 100 == 1 else label - 1 for label in labels]
        assert out[:total].tolist() == features_of(before).tolist()
    assert tails[[5, 2, 7, 1, 6, 3], 0].tolist() == [16, 32, 34, 116, 132, 133]
    assert tails[[0, 4]].isnan().all()

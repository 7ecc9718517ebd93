"""Two-way attention inside an image, and soft-capped scores, against a plain softmax."""

from dataclasses import replace

import pytest
import torch

from prefixserve.kernels.interface import Heads, Rotation
from support.paged import PagedSequences, random_qkv

HEADS = Heads(4, 2, 32)
IMAGES = [(3, 75), (76, 90)]  # the first crosses a chunk of 64 keys
LENGTH = 95


def expected(qkv, window, cap):
    q, k, v = qkv.double().unflatten(1, (-1, HEADS.size)).split([4, 2, 2], 1)
    scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(2, 1)) * HEADS.size**-0.5
    if cap:
        scores = cap * (scores / cap).tanh()
    visible = torch.ones(LENGTH, LENGTH).tril().bool()
    for start, end in IMAGES:
        visible[start:end, start:end] = True
    if window:
        visible &= torch.ones(LENGTH, LENGTH).triu(1 - window).bool()
    weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, v.repeat_interleave(2, 1)).flatten(1).float()


def attended(kernels, monkeypatch, qkv, window, cap, chunks):
    lookahead = torch.zeros(LENGTH, dtype=torch.int32, device=kernels.device)
    for start, end in IMAGES:
        lookahead[start:end] = torch.arange(end - start - 1, -1, -1)
    paged = PagedSequences(kernels, HEADS, [qkv], window=window)
    paged.rotation = Rotation(None)
    attend = type(kernels).paged_attention

    def two_way(queries, heads, scale, cache, pages, out, sinks):
        ahead = lookahead[paged.fed[0] - len(queries) : paged.fed[0]].clone()
        pages = replace(pages, lookahead=ahead)
        attend(kernels, queries, heads, scale, cache, pages, out, sinks, cap)

    monkeypatch.setattr(kernels, "paged_attention", two_way)
    return torch.cat([paged.feed([count]) for count in chunks]).float().cpu()


@pytest.mark.parametrize(("window", "cap"), [(None, None), (20, 1.5)])
def test_an_images_tokens_see_each_other(kernels, reference, monkeypatch, window, cap):
    qkv = random_qkv(LENGTH, HEADS)
    for each, tolerance in ((reference, 1e-5), (kernels, 3e-2)):
        found = attended(each, monkeypatch, qkv, window, cap, [2, 74, 19])
        torch.testing.assert_close(found, expected(qkv, window, cap), atol=tolerance, rtol=0)
    if kernels.name == "cpu":
        assert found.equal(attended(kernels, monkeypatch, qkv, window, cap, [LENGTH]))

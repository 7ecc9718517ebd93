"""Rows of host memory, against the tensors' own bytes."""

from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch

from prefixserve.workers.runner import page_copier
from support.engines import ON_GPU


@pytest.mark.parametrize("streamed", [False, True])
def test_a_row_has_all_layers_of_a_page_and_goes_back_to_any_block(streamed):
    """Without a GPU the streams are mocks, which leaves the staging and its parts."""
    device = "cuda" if streamed and ON_GPU else "cpu"
    cache, states = (
        torch.randn(3, 12, 8).to(device, torch.bfloat16),
        torch.randn(12, 2, 6).to(device),
    )
    streams = nullcontext() if ON_GPU else mock.patch.object(torch, "cuda")
    with streams, mock.patch.object(page_copier, "STAGING_BYTES", 100):  # two pages
        copier = (page_copier.StreamedPageCopier if streamed else page_copier.PageCopier)(
            cache, states
        )
        assert copier.page_bytes == (48, 48)
        for kind, pool in enumerate([cache.transpose(0, 1), states]):
            before, memory = pool.cpu().clone(), np.zeros((6, 48), np.uint8)
            copier.save(kind, [4, 0, 2, 1, 3], memory, [5, 1, 0, 3, 2], held=False).wait()
            assert memory[5].tobytes() == before[4].contiguous().view(torch.uint8).numpy().tobytes()
            copier.load(kind, [11, 7, 9], memory, [2, 5, 1]).wait()
            before[[11, 7, 9]] = before[[3, 4, 0]]
            assert torch.equal(pool.cpu(), before) and not memory[4].any()

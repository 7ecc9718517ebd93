"""What a worker does about NCCL, graphs and copies, shown on stand-ins for a GPU."""

from contextlib import closing
from threading import Event
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from prefixserve.configs.engine import GraphSettings
from prefixserve.workers.common.protocol.worker_info import Capacity
from prefixserve.workers.parallel import exchanges, group
from prefixserve.workers.parallel.launching import RankLauncher
from prefixserve.workers.runner import page_copier
from prefixserve.workers.runner.replay import Buckets


def capacity(sequences, step_tokens):
    return Capacity(
        context_tokens=4096,
        sequences=sequences,
        step_tokens=step_tokens,
        blocks=12,
        block_size=16,
        windows=(None,),
    )


@pytest.mark.parametrize("lost", [False, True])
def test_an_abort_that_blocks_holds_up_neither_closing_nor_the_report_of_a_loss(monkeypatch, lost):
    monkeypatch.setattr(group, "_ABANDON_TIMEOUT_S", 0)
    events, aborting, unblocked = [], Event(), Event()
    launcher = RankLauncher()
    launcher.lost = lambda: events.append("reported")

    def abort():
        events.append("aborting")
        aborting.set()
        unblocked.wait(60)
        events.append("aborted")

    with closing(group.Leader(1, launcher)) as leader:
        leader.on_lost = abort
        leader.start_serving()
        if lost:
            leader._lose(1, "has died")
    assert aborting.wait(60)
    assert events == ["reported"] * lost + ["aborting"]
    unblocked.set()


class FakeNccl:
    """Connects at its first collective, and cannot abort while a graph holds one, as NCCL does."""

    def __init__(self, graphs):
        self.graphs = graphs
        self.state = "unconnected"

    def rank(self):
        return 0

    def size(self):
        return 2

    def allreduce(self, tensors):
        self.state = "connected"
        return SimpleNamespace(wait=lambda: None)

    def abort(self):
        self.state = "hanging" if self.graphs else "aborted"


def test_nccl_connects_as_it_opens_and_a_loss_aborts_it_despite_graphs(monkeypatch):
    graphs = []
    nccl = FakeNccl(graphs)
    for name in ("dist", "torch", "_store", "_check_ranks_match"):
        monkeypatch.setattr(exchanges, name, mock.Mock())
    exchanges.dist.ProcessGroupNCCL.return_value = nccl
    kernels = SimpleNamespace(
        name="cuda",
        batch_invariant=False,
        device=torch.device("cuda", 0),
        call=lambda work: work(),
        release_recordings=graphs.clear,
    )
    ranks = SimpleNamespace(index=0, size=2, machines=["one", "one"])

    exchanges.open_exchange(ranks, kernels, [])
    assert nccl.state == "connected"
    graphs.append("a decoding step")
    ranks.on_lost()
    assert nccl.state == "aborted"


@pytest.mark.parametrize(("sequences", "tokens"), [(4, 512), (256, 512), (300, 768), (1024, 1536)])
def test_the_default_graphs_cover_a_full_batch_with_its_drafts(sequences, tokens):
    shapes = Buckets.of(GraphSettings(), sequences).shapes(capacity(sequences, 8192))
    assert shapes[-1][:2] == (tokens, sequences)
    assert sequences != 256 or len(shapes) == 87


def test_all_that_a_step_evicts_is_gathered_at_once_and_in_wide_words():
    cache = torch.randn(3, 12, 8).bfloat16()
    memory = np.zeros((5, 48), np.uint8)
    with (
        mock.patch.object(torch, "cuda"),
        mock.patch.object(page_copier, "STAGING_BYTES", 100),
        mock.patch.object(torch, "index_select", wraps=torch.index_select) as gather,
    ):
        copier = page_copier.StreamedPageCopier(cache, None, capacity(4, 5 * 16))
        copier.save(0, range(5), memory, range(5), held=False)
    assert [call.args[0].dtype for call in gather.call_args_list] == [torch.int64]
    assert (
        memory.tobytes()
        == cache.transpose(0, 1)[:5].contiguous().view(torch.uint8).numpy().tobytes()
    )

"""What a rank reads, holds and takes. No other process is needed to see that."""

from types import SimpleNamespace

import pytest
import torch

from prefixserve.configs.engine import EngineSettings
from prefixserve.kernels.exchange import Rank
from prefixserve.kernels.reference.backend import ReferenceKernels
from prefixserve.workers.building.assembly import describe_models, load_decoder
from prefixserve.workers.building.footprint import rank_share
from prefixserve.workers.models.checkpoint import ModelError
from prefixserve.workers.models.checkpoint.gguf.file import StoredTensor
from prefixserve.workers.parallel.exchanges import check_gpus
from prefixserve.workers.parallel.placement import RankLocation, RankPlacement
from support.checkpoints import edited
from support.gguf_samples import sample


class CountingKernels(ReferenceKernels):
    packed = 0

    def pack(self, weight, bias=None):
        self.packed += weight.shape[0] * weight.shape[1]
        return super().pack(weight, bias)


@pytest.mark.parametrize("family", ["phi3", "mixtral"])
def test_a_rank_reads_and_holds_only_its_share(family, tmp_path, monkeypatch):
    file = sample(family).encoded("Q8_0", "F16").write(tmp_path / "model.gguf")
    [(files, model)] = describe_models(EngineSettings(model=file))
    read, rows = [], StoredTensor.rows
    monkeypatch.setattr(StoredTensor, "rows", lambda *a: read.append(rows(*a)) or read[-1])

    def load(exchange):
        read.clear()
        load_decoder(files, model, kernels := CountingKernels(), 4, exchange=exchange)
        return torch.tensor([sum(map(len, read)), kernels.packed])

    bytes_read, held = (load(SimpleNamespace(rank=Rank(1, 2))) / load(None)).tolist()
    assert 0.49 < bytes_read < 0.52 and 0.49 < held < 0.51
    held = float((load(SimpleNamespace(rank=Rank(3, 4))) / load(None))[1])
    assert 0.25 < held < 0.3  # with a whole KV head of two
    assert rank_share(model, 4) == pytest.approx(held, abs=0.005)


@pytest.mark.parametrize(
    ("heads", "kv", "size", "possible"),
    [(9, 3, 2, "1, 3, 9"), (12, 4, 3, "1, 2, 4, 12"), (4, 1, 8, "1, 2, 4")],
)
def test_an_impossible_size_is_refused_with_the_possible_ones(
    heads, kv, size, possible, tiny_model, tmp_path
):
    shape = {"num_attention_heads": heads, "num_key_value_heads": kv, "hidden_size": 72}
    settings = EngineSettings(
        model=edited(tiny_model, tmp_path, **shape), tensor_parallel_size=size
    )
    with pytest.raises(ModelError, match=f"is {size}, .* possible sizes: {possible}$"):
        describe_models(settings)


SOCKETS = [{0, 1, 2, 3}, {4, 5, 6, 7}]


@pytest.mark.parametrize(
    ("machines", "sockets", "threads"),
    [("aa", [0, 1], 4), ("aaaa", [0, 0, 1, 1], 2), ("abab", [0, 0, 1, 1], 4), ("ab", None, 8)],
)
def test_ranks_keep_to_a_socket_each_if_they_cover_all(machines, sockets, threads):
    arrivals = [RankLocation(machine, None) for machine in machines]
    for rank in range(len(machines)):
        placement = RankPlacement.of(rank, arrivals, SOCKETS)
        assert placement.cores == (SOCKETS[sockets[rank]] if sockets else set(range(8)))
        assert placement.threads == threads


@pytest.mark.parametrize(
    ("given", "seen"),
    [
        (["5", "2"], ["5,2", "2,5"]),  # by Ray
        (["4,6,7", "4,6,7"], ["4,6,7", "6,7,4"]),  # by the user of LLM
        ([None, None], [None, "1,0"]),
        (["", ""], [None, None]),
    ],
)
def test_a_rank_sees_its_own_gpu_first_and_then_its_neighbours(given, seen):
    arrivals = [*(RankLocation("a", gpus) for gpus in given), RankLocation("b", "0")]
    assert [RankPlacement.of(rank, arrivals, SOCKETS).gpus for rank in range(3)] == [*seen, "0"]


def test_too_few_gpus_are_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    placement = RankPlacement.of(0, [RankLocation("a", None)] * 2, SOCKETS)
    check_gpus("cpu", placement)
    with pytest.raises(ModelError, match="2 ranks need a GPU each, but torch finds 1"):
        check_gpus("auto", placement)

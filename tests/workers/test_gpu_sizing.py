"""How much of a GPU's memory becomes KV cache."""

from types import SimpleNamespace

import pytest
import torch

from prefixserve.configs.engine import EngineSettings
from prefixserve.kernels.cuda.gpu import GpuMemory
from prefixserve.kernels.reference.backend import ReferenceKernels
from prefixserve.workers.building.assembly import describe_models, load_decoder
from prefixserve.workers.building.sizing import cache_budget_bytes, size_cache
from prefixserve.workers.models.checkpoint import ModelError
from support.engines import ON_GPU, answer, make_engine

GIB = 2**30
BLOCK_BYTES = 2 * 2 * 16 * 2 * 64 * 4  # layers, K and V, tokens, heads, head size, float32
NO_GRAPHS = {"enabled": False}


class MeasuredKernels(ReferenceKernels):
    """Reports a card of 80 GiB, and notes the largest work that it saw while measuring."""

    name = "cuda"

    def __init__(self, available_gb, peak_gb):
        super().__init__()
        memory = GpuMemory(80 * GIB, available_gb * GIB, peak_gb * GIB)
        self.gpu = SimpleNamespace(measure=lambda work: work() or memory)
        self.most_tokens = self.most_draws = 0

    def embed(self, tokens, *rest):
        self.most_tokens = max(self.most_tokens, len(tokens))
        super().embed(tokens, *rest)

    def sample(self, logits, *rest):
        self.most_draws = max(self.most_draws, len(logits))
        super().sample(logits, *rest)


def cache_gb(model, kernels, share=1.0, graphs=NO_GRAPHS, step_tokens=32, **fields):
    settings = EngineSettings(model=model, max_running_sequences=4, graphs=graphs, **fields)
    decoders = [
        load_decoder(files, description, kernels, step_tokens)
        for files, description in describe_models(settings)
    ]
    budget = cache_budget_bytes(settings, decoders, step_tokens, share)
    capacities = size_cache(settings, decoders, step_tokens, budget)
    return sum(capacity.blocks for capacity in capacities) * BLOCK_BYTES / GIB


@pytest.mark.parametrize(
    ("available_gb", "share", "utilization", "expected"),
    [
        pytest.param(79, 1.0, 0.9, 72 - 17 - 1, id="a whole card"),
        pytest.param(79, 0.5, 0.8, 32 - 17 - 1, id="half, before the neighbour starts"),
        pytest.param(45, 0.5, 0.8, 32 - 17 - 1, id="half, after the neighbour has started"),
        pytest.param(30, 1.0, 0.9, 30 - 17 - 1, id="a stranger holds most of the card"),
    ],
)
def test_the_cache_gets_the_share_less_the_peak(
    tiny_model, caplog, available_gb, share, utilization, expected
):
    kernels = MeasuredKernels(available_gb, peak_gb=17)
    assert cache_gb(tiny_model, kernels, share, gpu_memory_utilization=utilization) == expected
    assert ("Only 30.0 GiB" in caplog.text) == (available_gb == 30)


def test_each_graph_and_a_draft_model_come_out_of_the_same_share(tiny_model):
    graphs = {"batch_sizes": (1, 4), "token_counts": (4, 8)}
    speculation = {"drafter": "model", "draft_model": tiny_model}
    size = cache_gb(tiny_model, MeasuredKernels(79, 17), graphs=graphs, speculation=speculation)
    assert size == 54 - 2 * 4 * 4 / 1024


def test_the_peak_is_that_of_the_most_tokens_and_the_most_draws(tiny_model):
    kernels = MeasuredKernels(79, 17)
    cache_gb(tiny_model, kernels, step_tokens=300)
    assert (kernels.most_tokens, kernels.most_draws) == (300, 4 + 256)


def test_the_largest_graph_is_captured_within_the_measured_peak(tiny_model):
    kernels = MeasuredKernels(79, 17)
    recorded = []
    kernels.record = lambda launches: recorded.append(len(launches.args[0].tokens)) or launches
    cache_gb(tiny_model, kernels, graphs={"batch_sizes": (1, 4), "token_counts": (4, 8)})
    assert recorded == [8]


def test_a_stated_size_is_taken_without_measuring(tiny_model):
    kernels = MeasuredKernels(79, 17)
    assert cache_gb(tiny_model, kernels, kv_cache_gb=3) == 3 and kernels.most_tokens == 0


def test_a_model_that_leaves_no_room_is_refused_with_both_sizes(tiny_model):
    with pytest.raises(ModelError, match=r"needs 18\.0 GiB.*has 14\.4 GiB.*gpus_per_worker"):
        cache_gb(tiny_model, MeasuredKernels(79, 17), share=0.2)


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_a_worker_fills_its_share_of_a_real_card_and_no_more(tiny_model):
    torch.cuda.empty_cache()
    total = torch.cuda.mem_get_info()[1]
    share = torch.cuda.memory_reserved() + 4 * GIB
    engine = make_engine(tiny_model, kv_cache_gb=None, gpu_memory_utilization=share / total)
    answer(engine, [5] * 2000)
    assert share - 2 * GIB < torch.cuda.memory_reserved() < share

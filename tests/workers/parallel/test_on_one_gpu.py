"""What one card can show of several ranks. NCCL needs a card for each rank, so here it has one.

`bench/conformance/parallel_families.py --emulated` runs the like without a card.
"""

from contextlib import closing
from threading import Event

import pytest
import torch

from prefixserve.kernels.choice import load_kernels
from prefixserve.kernels.exchange import Rank
from prefixserve.workers.parallel.exchanges import open_distributed
from prefixserve.workers.parallel.group import Leader
from support.adapters import save_adapter
from support.backends import ON_GPU
from support.checkpoints import HYBRID, save_tiny_model
from support.engines import make_request, run
from support.quantised_checkpoints import save_quantised
from support.ranks import (
    ForkingLauncher,
    all_logits,
    engine_on,
    follow_over_gloo,
    gloo_for_nccl,
    logprob_table,
)

pytestmark = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")

SETTINGS = {"device": "cuda", "tuning_s": 0, "max_running_sequences": 4}
GRAPHS = {"batch_sizes": (4,), "token_counts": (4, 12)}


def test_nccl_connects_at_once_runs_in_a_graph_and_closes_while_that_graph_lives():
    kernels = load_kernels("cuda", torch.bfloat16, 1)
    aborted = Event()
    with closing(Leader(1)) as leader:
        exchange = open_distributed(leader, Rank(), kernels)
        assert exchange._group._is_initialized()
        x, doubled, out = torch.zeros(3, 4, 64, dtype=torch.bfloat16, device=kernels.device)

        def launches():
            kernels.add_scaled(x, 2, doubled)
            exchange.merge(doubled)
            exchange.gather(doubled, out)

        replay = kernels.record(launches)
        for value in (1.0, 3.0):
            x.fill_(value)
            replay()
            assert out.eq(2 * value).all()
        abandon = leader.on_lost
        leader.on_lost = lambda: (abandon(), aborted.set())
    assert aborted.wait(60), "NCCL's abort never returned"
    with pytest.raises(RuntimeError):
        replay()  # The graph has been destroyed.


@pytest.fixture(scope="module")
def sharing():
    """Two ranks on the one card. The follower claims another machine, and so takes card 0 too."""
    launcher = ForkingLauncher("another machine", life=follow_over_gloo)
    with gloo_for_nccl(), closing(Leader(2, launcher)) as leader:
        yield leader


@pytest.mark.parametrize("scheme", [None, "AWQ", "FP8 by block"])
def test_two_ranks_that_split_sums_match_one_within_rounding(scheme, sharing, tmp_path):
    family = {"model_type": "mixtral", "num_local_experts": 2} if scheme == "AWQ" else {}
    model = save_tiny_model(tmp_path / "plain", dtype=torch.float16, **family)
    settings = SETTINGS | {"graphs": {"enabled": False}}  # Gloo cannot be captured.
    adapter = None
    if scheme:
        model = save_quantised(model, tmp_path, scheme)[0]
    else:
        adapter = save_adapter(tmp_path / "adapter", model, target_modules="all-linear")
        settings["lora"] = {"folder": str(tmp_path)}
    expected = logprob_table(engine_on(None, model, **settings), adapter=adapter)
    engine = engine_on(sharing, model, **settings)
    assert engine.runner.local.decoder.layers[0].branches[0].sublayer.output.reduces
    error = (logprob_table(engine, adapter=adapter) - expected).norm()
    spread = (expected - expected.mean(1, keepdim=True)).norm()
    assert error < (0.15 if scheme == "FP8 by block" else 0.02) * spread  # FP8 rounds inputs too.


@pytest.mark.parametrize("fields", [{}, HYBRID], ids=["dense", "hybrid"])
def test_two_stages_in_graphs_give_the_bits_of_one_in_the_invariant_mode(fields, sharing, tmp_path):
    model = save_tiny_model(tmp_path, dtype=torch.bfloat16, **fields)
    settings = SETTINGS | {"batch_invariant": True, "graphs": GRAPHS}
    requests = [make_request([id] * 20, 20, 1.0, logprobs=3) for id in (5, 6, 7)]

    def observe(engine):
        return all_logits(engine), [output.deltas for output in run(engine, *requests)]

    expected = observe(engine_on(None, model, **settings))
    assert observe(engine_on(sharing, model, stages=2, **settings)) == expected

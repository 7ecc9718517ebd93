"""Recurrent hybrids on real kernels: memory for their state, and drafts in recorded passes."""

from dataclasses import replace
from unittest import mock

import pytest

from prefixserve.workers.building import assembly
from prefixserve.workers.models.checkpoint import ModelError
from support.backends import CUDA, backend
from support.checkpoints import HYBRID, save_tiny_model
from support.engines import answer, make_engine, make_request, run
from support.fake_runner import FixedCosts
from support.families import assert_matches_transformers

GIB = 2**30
# Two layers of 4 matrices of 16 x 24, with the last 3 inputs of 2 x 2 x 16 + 4 x 24 channels.
STATE_BYTES = 2 * (4 * 16 * 24 + 3 * 160) * 4
PLAIN = {"speculation": {"drafter": "none"}}
PROMPT = list(range(10, 50))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), **HYBRID)


@pytest.fixture(autouse=True)
def free_drafts():
    with mock.patch.object(assembly, "calibrate", lambda *_: FixedCosts()):
        yield


@pytest.mark.parametrize(("settings", "share"), [({}, 0.5), ({"state_cache_gb": 0.001}, 0.1)])
def test_states_and_blocks_share_the_budget(model, settings, share):
    runner = make_engine(model, kv_cache_gb=0.01, **settings).runner
    states = runner.states.slots.nbytes + runner.states.log.nbytes
    assert runner.states.slots[0].nbytes == STATE_BYTES
    assert share * 0.01 * GIB - STATE_BYTES < states <= share * 0.01 * GIB
    assert 0.0099 * GIB < states + runner.cache.nbytes <= 0.01 * GIB


def test_one_slot_serves_one_sequence_at_a_time(model):
    engine = make_engine(model, state_cache_gb=1.5 * STATE_BYTES / GIB)
    assert (engine.worker_info.capacity.states, engine.worker_info.capacity.sequences) == (1, 1)
    outputs = run(engine, make_request(PROMPT), make_request(PROMPT))
    assert [each.deltas[0] for each in outputs] == [answer(make_engine(model), PROMPT)] * 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"state_cache_gb": 1e-6}, "of recurrent state, .* raise state_cache_gb"),
        ({"kv_cache_gb": 1e-6}, "of recurrent state, .* raise kv_cache_gb"),
        ({"state_cache_gb": 3}, "state_cache_gb is 3, but .* 0.02 GiB; .* raise kv_cache_gb"),
        ({"state_cache_gb": 0.02}, "holds 0 tokens .* or lower state_cache_gb"),
    ],
)
def test_a_budget_that_cannot_work_stops_start_up(model, settings, message):
    with pytest.raises(ModelError, match=message):
        make_engine(model, **settings)


def test_a_model_without_attention_forks_and_resumes(tmp_path):
    config = HYBRID | {"layer_types": ["linear_attention"] * 3}
    model = save_tiny_model(tmp_path, use_cache=False, **config)  # the oracle's cache needs some
    engine = assert_matches_transformers(model, samples=2)
    assert engine.runner.cache.nbytes == 0
    cold, warm = (run(engine, make_request(PROMPT, logprobs=5))[0] for _ in range(2))
    assert warm.prefill.cached_tokens == 32 and warm.deltas == cold.deltas


def test_padded_graphs_roll_drafts_back_fork_and_resume(model):
    requests = [make_request(PROMPT[:13], 9), make_request(PROMPT[5:9], 3, temperature=0.9, n=2)]
    plain = make_engine(model, backend("reference"), **PLAIN)
    expected = [[d.token_ids for d in output.deltas] for output in run(plain, *requests)]
    guess = expected[0][0].copy()
    guess[5] += 1
    requests[0] = replace(requests[0], prediction=guess)

    graphs = {"batch_sizes": (4,), "token_counts": (6, 20)}
    small = {"max_step_tokens": 20, "max_running_sequences": 4, "max_context_tokens": 32}
    engine = make_engine(model, backend(f"{CUDA}-float32"), graphs=graphs, **small)
    assert [[d.token_ids for d in output.deltas] for output in run(engine, *requests)] == expected
    assert 2 < engine.stats.accepted_drafts < engine.stats.drafts
    [later] = run(engine, make_request(PROMPT[:13] + expected[0][0][:7], 2))
    assert (later.prefill.cached_tokens, later.deltas[0].token_ids) == (16, expected[0][0][7:])

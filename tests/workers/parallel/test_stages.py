"""Pipeline stages give the bits of one process, and each holds only its own part of the model.

`test_equal_bits.py` has images and tiers. `bench/conformance/parallel_families.py` tries every
family.
"""

import signal
import socket
from contextlib import closing
from functools import partial
from threading import Timer

import psutil
import pytest
import torch

from prefixserve import LLM, SamplingParams
from prefixserve.configs.engine import EngineSettings
from prefixserve.deploy.llm import generating
from prefixserve.workers.building.assembly import describe_models
from prefixserve.workers.common.protocol.requests import Beams
from prefixserve.workers.models.architectures.registry import describe
from prefixserve.workers.models.checkpoint import Checkpoint, ModelError
from prefixserve.workers.models.stages import cut_into_stages
from prefixserve.workers.parallel.group import Leader, RankLost
from support.adapters import save_adapter
from support.checkpoints import VOCABULARY, edited, save_model, save_tiny_model
from support.cluster import wait_for
from support.engines import answer, make_request, run
from support.fake_runner import FixedCosts
from support.gguf_families import family_model
from support.ranks import CUTTABLE, ForkingLauncher, assert_equals_one_rank, engine_on, is_gone

NARROW = {"hidden_size": 64, "intermediate_size": 32}


@pytest.mark.parametrize("family", ["gemma4_text small", "gemma3_text", "granitemoehybrid"])
def test_each_kind_of_cut_between_two_stages(family, two, tmp_path):
    """These have per-layer embeddings and shared KV, cache groups, and no pending output."""
    model = family_model(family, **CUTTABLE.get(family, {})).to(torch.bfloat16)
    assert_equals_one_rank(two, save_model(tmp_path, model), stages=2, kv_cache_dtype="int8")


@pytest.mark.parametrize("machine", ["local", "another"], ids=["shared memory", "gloo"])
def test_two_stages_of_two_ranks_with_a_draft_model_on_the_first(machine, tiny_model, tmp_path):
    draft = save_tiny_model(tmp_path, num_hidden_layers=1)

    def observe(engine):
        engine.speculator._drafters[1]._costs = FixedCosts(0.001)
        request = make_request(range(5, 25), 12, logprobs=VOCABULARY, prompt_logprobs=True)
        [output] = run(engine, request)
        assert engine.stats.drafts > 0
        return output.prefill.logprobs, output.deltas

    speculation = {"drafter": "model", "draft_model": draft}
    with closing(Leader(4, ForkingLauncher(machine))) as leader:
        assert_equals_one_rank(leader, tiny_model, observe, stages=2, speculation=speculation)


def test_a_mixed_batch_on_four_stages_with_adapters_and_too_few_blocks(four, tmp_path):
    model = save_tiny_model(tmp_path / "model", num_hidden_layers=4, **NARROW)
    first = save_adapter(tmp_path / "first", model, 1)
    tables = {"target_modules": ["q_proj", "lm_head"], "trainable_token_indices": [11, 12]}
    second = save_adapter(tmp_path / "second", model, 2, **tables)
    common = {"temperature": 1.0, "logprobs": 3}
    requests = [
        make_request([5, 6], 30, n=3, repetition_penalty=1.3, logit_bias={9: 2.0}, **common),
        make_request([7], 9, grammar="start: /[a-f]{30}/", token_ids={2}, **common),
        make_request(range(9, 49), 14, prompt_logprobs=True, adapter=second, **common),
        make_request(range(9, 29), 30, adapter=first, **common),
        make_request([8, 9, 10] * 4, 20, beams=Beams(2)),
    ]
    prediction = tuple(answer(engine_on(None, model), [3, 4], 30).token_ids)
    requests.append(make_request([3, 4], 30, prediction=prediction, logprobs=3))

    def observe(engine):
        return [(output.deltas, output.prefill.logprobs) for output in run(engine, *requests)]

    lora = {"folder": str(tmp_path), "max_resident": 1}
    expected = observe(engine_on(None, model, lora=lora))
    block_gb = 16 * 2 * 2 * 64 * 4 / 2**30  # of one layer
    engine = engine_on(four, model, stages=4, lora=lora, kv_cache_gb=9 * block_gb)
    assert observe(engine) == expected
    assert engine.worker_info.capacity.blocks == 9
    assert engine.stats.preemptions > 0 and engine.stats.accepted_drafts > 0


@pytest.mark.usefixtures("no_calibration")
def test_an_llm_in_stages_takes_new_weights_and_sleeps(two_models, monkeypatch):
    launcher = ForkingLauncher()
    small = {"kv_cache_gb": 0.01, "threads": 1, "max_step_tokens": 16}
    params = SamplingParams(seed=3, n=2, logprobs=5)

    def outputs(llm):
        return llm.generate("the cat", params, use_tqdm=False)[0].outputs

    expected = []
    for model in two_models:
        with LLM(model, **small) as llm:
            expected.append(outputs(llm))
    monkeypatch.setattr(generating, "Leader", partial(Leader, launcher=launcher))
    with LLM(two_models[0], pipeline_parallel_size=2, **small) as llm:
        assert llm.get_world_size() == 2 and outputs(llm) == expected[0]
        llm.update_weights(two_models[1])
        assert outputs(llm) == expected[1] != expected[0]
        llm.sleep(level=2)
        llm.wake_up()
        assert outputs(llm) == expected[1]
    assert not launcher.processes[0].is_alive()


def described(model, **settings):
    return describe_models(EngineSettings(model=str(model), **settings))[0][1]


def test_a_stage_loads_and_caches_only_its_own_layers(two, tmp_path):
    model = save_tiny_model(tmp_path, num_hidden_layers=4, **NARROW)
    whole, staged = engine_on(None, model), engine_on(two, model, stages=2)
    first = staged.runner.local.decoder
    assert [bool(layer.branches) for layer in first.layers] == [True, True, False, False]
    assert not hasattr(first.final_norm, "weight")
    assert staged.worker_info.capacity.blocks // 2 == whole.worker_info.capacity.blocks
    assert "stages" in staged.worker_info.worker_identity.layout  # Its pages suit no other worker.


@pytest.mark.parametrize(
    ("vocabulary", "stages", "edges"),
    [(320, 3, (0, 3, 6, 9)), (320, 9, tuple(range(10))), (8000, 2, (0, 6, 9))],
)
def test_stages_get_equal_work_counting_the_output_layer(
    vocabulary, stages, edges, tiny_model, tmp_path
):
    """A layer has about 120,000 weights, and half of the larger output layer is 384,000."""
    folder = edited(tiny_model, tmp_path, vocab_size=vocabulary, num_hidden_layers=9)
    model = describe(Checkpoint.open(str(folder)))
    assert cut_into_stages(model, stages, "")[0].edges == edges


def test_more_stages_than_the_layers_allow_are_refused(tiny_model, tmp_path):
    with pytest.raises(ModelError, match=r"pipeline_parallel_size is 3.*at most 2 stages"):
        described(tiny_model, pipeline_parallel_size=3)
    with pytest.raises(ModelError, match="pipeline_parallel_size 2 needs a native model"):
        described(tiny_model, pipeline_parallel_size=2, model_impl="transformers")


@pytest.mark.parametrize("fault", ["killed", "hung", "link cut"])
def test_a_lost_stage_fails_the_engine_and_leaves_no_process(fault, tiny_model):
    launcher = ForkingLauncher(hang_timeout_s=1 if fault == "hung" else 60)
    with closing(Leader(2, launcher)) as leader:
        engine = engine_on(leader, tiny_model, stages=2)
        last = psutil.Process(launcher.processes[0].pid)
        if fault == "link cut":
            leader.links._next.socket.shutdown(socket.SHUT_RDWR)
        else:
            last.suspend()  # so that the step is waiting for it
        if fault == "killed":
            Timer(0.1, last.send_signal, [signal.SIGKILL]).start()
        cause = {"killed": "[Rr]ank 1", "hung": "Rank 1 of 2 has been silent"}
        with pytest.raises(RankLost, match=cause.get(fault, "lost its link")):
            answer(engine, [5, 6, 7])
        wait_for(lambda: is_gone(last))

"""Speed never changes the answer: on the CPU, to the last bit of every logprob."""

import random
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from llguidance import LLMatcher

from prefixserve.workers.common.protocol.requests import Beams, Progress
from prefixserve.workers.engine.drafting.lookup import LookupDrafter, OutputHistory
from prefixserve.workers.engine.drafting.speculator import Speculator
from prefixserve.workers.engine.engine import Engine
from prefixserve.workers.engine.scheduler.admission import shortest_first
from support.checkpoints import HYBRID, VOCABULARY, save_tiny_model
from support.configs import DEEPSEEK, SMALL_GEMMA4
from support.engines import ON_GPU, make_engine, make_request, run
from support.fake_runner import FixedCosts

SCHEMA = {"type": "array", "items": {"enum": ["north", "south"]}, "minItems": 3, "maxItems": 3}
WINDOWED = {
    "model_type": "gemma3_text",
    "num_hidden_layers": 3,
    "sliding_window": 24,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
}
EXPERTS = {
    "model_type": "qwen3_moe",
    "num_experts": 11,
    "num_experts_per_tok": 5,
    "moe_intermediate_size": 44,
}
SETUPS = {
    "llama": ({}, {}),
    "windowed": (WINDOWED, {}),
    "bfloat16-matmuls": ({}, {"cpu_products": "bfloat16"}),
    "experts": (EXPERTS, {}),
    "latent": (DEEPSEEK, {}),
    "shared-kv-int8": (SMALL_GEMMA4, {"kv_cache_dtype": "int8"}),
    "hybrid": (HYBRID, {}),
    "convolution": ({"model_type": "lfm2", "layer_types": ["conv", "full_attention"]}, {}),
    "transformers": (EXPERTS, {"model_impl": "transformers"}),
}


def traffic():
    """Asking for the whole vocabulary's logprobs compares all the logits."""
    rng = random.Random(0)
    stem = rng.choices(range(3, VOCABULARY), k=100)
    top = 0 if ON_GPU else VOCABULARY
    penalties = {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "presence_penalty": 0.2}
    grammar = LLMatcher.grammar_from_json_schema(SCHEMA, {"whitespace_flexible": False})
    return [
        make_request(stem[:length], 40, logprobs=top, **fields)
        for length, fields in [
            (64, {}),
            (64, {"temperature": 1.0, "top_k": 50, "top_p": 0.9, "strings": ("e",)}),
            (1, {"temperatures": (0.0, 0.8, 1.3), "min_p": 0.02, "seed": 5}),
            (37, {"temperature": 0.7, "logit_bias": {7: 4.0, 8: -100.0}, **penalties}),
            (100, {"prompt_logprobs": True, "strings": ("ta", "Z")}),
            (48, {"beams": Beams(3), "n": 2}),
            (33, {"temperature": 1.0, "n": 2, "grammar": grammar, "token_ids": {2}}),
            (17, {"temperature": 1.0, "token_ids": {*range(100)}, "min_tokens": 9}),
        ]
    ]


def fresh(engine, drafts=False, admission=shortest_first, **capacity):
    """The same runner behind an empty scheduler, for which drafts cost nothing."""
    drafters = [LookupDrafter(OutputHistory(1 << 20))] if drafts else []
    worker_info = replace(
        engine.worker_info, capacity=replace(engine.worker_info.capacity, **capacity)
    )
    speculator = Speculator(drafters, FixedCosts(), 7)
    speculator.note_wait = lambda lost_s: None  # not even the overlap
    shared = engine.vocabulary, engine.compile_grammar
    return Engine(
        worker_info, engine.runner, engine.costs, speculator, *shared, admission=admission
    )


def answers(outputs):
    assert not any(output.error for output in outputs)
    if ON_GPU:  # there, matrix products vary in their last bits with the batch's shape
        return [[(delta.token_ids, delta.text) for delta in output.deltas] for output in outputs]
    return [(output.deltas, output.prefill.logprobs) for output in outputs]


@pytest.fixture(
    scope="module",
    params=list(SETUPS.values()),
    ids=list(SETUPS),
)
def engine(request, tmp_path_factory):
    config, settings = request.param
    dtype = torch.float32 if ON_GPU else torch.bfloat16
    model = save_tiny_model(tmp_path_factory.mktemp("model"), dtype=dtype, **config)
    return make_engine(model, threads=2, max_step_tokens=256, **settings)


@pytest.fixture(scope="module")
def alone(engine):
    return [run(fresh(engine), request)[0] for request in traffic()]


def test_batched_equals_alone(engine, alone):
    assert answers(run(fresh(engine), *traffic())) == answers(alone)


def test_the_order_of_admission_changes_no_answer(engine, alone):
    newest_first = fresh(engine, admission=lambda prompts, _: reversed(prompts), sequences=4)
    assert answers(run(newest_first, *traffic())) == answers(alone)


def test_warm_equals_cold(engine, alone):
    warm = fresh(engine)
    run(warm, *traffic())
    outputs = run(warm, *traffic())
    assert [output.prefill.cached_tokens for output in outputs] == [48, 48, 0, 32, 0, 32, 32, 16]
    assert answers(outputs) == answers(alone)


@pytest.mark.parametrize("step_tokens", [2, 23])
def test_chunked_equals_whole(engine, alone, step_tokens):
    assert answers(run(fresh(engine, step_tokens=step_tokens), *traffic())) == answers(alone)


def test_preempted_equals_undisturbed(engine, alone):
    tight = fresh(engine, blocks=14 * len(engine.worker_info.capacity.windows))
    assert answers(run(tight, *traffic())) == answers(alone)
    assert tight.stats.preemptions > 0 and tight.scheduler.pool.used == 0


def test_overlapped_equals_in_turn(engine, alone, monkeypatch):
    """Even if a sequence is preempted, or finds no token, while its next step is under way."""
    monkeypatch.setattr(engine.runner, "asynchronous", True)
    monkeypatch.setattr(engine.runner, "submit", submit := Mock(wraps=engine.runner.submit))
    doomed = make_request([5], grammar='start: "ab"', token_ids={2, 68}, min_tokens=3)
    overlapped = fresh(engine, blocks=14 * len(engine.worker_info.capacity.windows))
    failed, *others = run(overlapped, doomed, *traffic())
    assert answers(others) == answers(alone)
    assert failed.deltas[0].text == "a" and "No token can follow" in failed.error.message
    assert overlapped.stats.preemptions > 0 and overlapped.scheduler.pool.used == 0
    decodes = [call.args[0].decodes for call in submit.call_args_list]
    assert sum(each.carried for each in decodes) > 30
    assert any(each.constraints is None for each in decodes)


@pytest.mark.parametrize("overlapped", [False, True], ids=["in turn", "overlapped"])
def test_speculation_equals_none(engine, alone, monkeypatch, overlapped):
    monkeypatch.setattr(engine.runner, "asynchronous", overlapped)
    speculating = fresh(engine, drafts=True)
    for _ in range(2):  # the second round drafts from the first one's outputs
        assert answers(run(speculating, *traffic())) == answers(alone)
    assert 100 < speculating.stats.accepted_drafts < speculating.stats.drafts


@pytest.mark.parametrize("sent", [1, 6])
def test_a_resumed_request_sends_exactly_the_rest(engine, alone, sent):
    for request, whole in zip(traffic(), alone, strict=True):
        if request.beams:
            continue
        first, received = fresh(engine), [[] for _ in whole.deltas]
        first.add(first.prepare(request))
        while not first.idle and len(received[0]) < sent:
            for delta in (delta for output in first.step() for delta in output.deltas):
                received[delta.index].append(delta)
        resume = tuple(
            Progress(tuple(t for d in got for t in d.token_ids), bool(got[-1].finish_reason))
            for got in received
        )
        if not first.idle:
            for delta in run(fresh(engine), replace(request, resume=resume))[0].deltas:
                received[delta.index].append(delta)
        for (delta, *later), expected in zip(received, whole.deltas, strict=True):
            for each in later:
                delta.extend(each)
            assert (delta.token_ids, delta.text) == (expected.token_ids, expected.text)
            assert ON_GPU or delta == expected


@pytest.mark.parametrize("config", [{}, HYBRID], ids=["llama", "hybrid"])
def test_a_draft_model_changes_no_answer(config, tmp_path):
    target = save_tiny_model(tmp_path / "target", **config)
    draft = save_tiny_model(tmp_path / "draft", vocab_size=VOCABULARY + 64, num_hidden_layers=1)
    expected = answers(run(make_engine(target, speculation={"drafter": "none"}), *traffic()))
    for model, least_accepted in ((draft, 0), (target, 100)):
        engine = make_engine(target, speculation={"drafter": "model", "draft_model": model})
        speculator = engine.speculator
        speculator._costs, speculator._drafters[1]._costs = FixedCosts(), FixedCosts(0.001)
        assert answers(run(engine, *traffic())) == expected
        assert engine.stats.drafts > 100 and engine.stats.accepted_drafts >= least_accepted


def test_a_request_with_no_possible_token_fails_alone(engine, alone):
    doomed = make_request([5], grammar='start: "a"', token_ids={2, 67}, min_tokens=3)
    failed, *others = run(fresh(engine), doomed, *traffic())
    assert failed.finished and "No token can follow" in failed.error.message
    assert answers(others) == answers(alone)

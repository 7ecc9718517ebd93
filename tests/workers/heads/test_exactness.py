"""A head changes no answer, whatever else happens, and drafts as well after any of it."""

import random
from dataclasses import replace
from unittest.mock import Mock

import pytest
from llguidance import LLMatcher

from prefixserve.workers.common.protocol.requests import Beams, Progress
from prefixserve.workers.engine.drafting.head_costs import HeadRecord
from prefixserve.workers.engine.drafting.lookup import LookupDrafter, OutputHistory
from prefixserve.workers.engine.drafting.speculator import Speculator
from prefixserve.workers.engine.engine import Engine
from support.backends import ON_GPU
from support.checkpoints import HYBRID, VOCABULARY, random_model, save_model, tiny_config
from support.configs import SMALL_GEMMA4
from support.drafting import assert_drafts_match, drafting_engine, record_drafts
from support.engines import make_engine, make_request, run
from support.fake_runner import FixedCosts
from support.heads import Assistant, DFlash, Eagle3, Mtp, save_head

SCHEMA = {"type": "array", "items": {"enum": ["north", "south"]}, "minItems": 3, "maxItems": 3}
ATTENDING_LAST = HYBRID | {"layer_types": ["linear_attention"] * 2 + ["full_attention"]}
SETUPS = {
    "eagle3": ({}, Eagle3, {}),
    "mtp on a hybrid": (ATTENDING_LAST, Mtp, {}),
    "dflash in int8": ({}, DFlash, {} if ON_GPU else {"kv_cache_dtype": "int8"}),
    "assistant": (SMALL_GEMMA4, Assistant, {}),
}
MODES = [True] if ON_GPU else [False, True]
by_mode = pytest.mark.parametrize(
    "overlaps", MODES, ids=lambda on: "overlapped" if on else "in turn"
)


def traffic():
    """At a high temperature the shared noise makes even a random head right most of the time."""
    stem = random.Random(0).choices(range(3, VOCABULARY), k=70)
    penalties = {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "presence_penalty": 0.2}
    grammar = LLMatcher.grammar_from_json_schema(SCHEMA, {"whitespace_flexible": False})
    return [
        make_request(stem[:length], 36, logprobs=3, seed=seed, **fields)
        for seed, (length, fields) in enumerate([
            (64, {}),
            (64, {"temperature": 4.0, "strings": ("e",)}),
            (1, {"temperatures": (0.0, 3.0, 6.0), "token_ids": {*range(10)}}),
            (37, {"temperature": 5.0, "logit_bias": {7: 9.0, 8: -100.0}, **penalties}),
            (70, {"temperature": 8.0, "prompt_logprobs": True}),
            (48, {"beams": Beams(2), "n": 2}),
            (33, {"temperature": 4.0, "n": 2, "grammar": grammar, "token_ids": {2}}),
            (17, {"temperature": 4.0, "token_ids": {*range(100)}, "min_tokens": 9}),
            (20, {"temperature": 5.0, "grammar": r"start: /[^a-m]+/"}),
        ])
    ]  # fmt: skip


def answers(outputs):
    assert not any(output.error for output in outputs)
    if ON_GPU:  # there, matrix products vary in their last bits with the batch's shape
        return [[(delta.token_ids, delta.text) for delta in output.deltas] for output in outputs]
    return [(output.deltas, output.prefill.logprobs) for output in outputs]


class Setup:
    def __init__(self, folder, target_fields, kind, settings):
        self.oracle = oracle = kind(random_model(tiny_config(**target_fields)))
        model = save_model(folder / "target", oracle.target)
        head = save_head(oracle, model, folder / "head")
        settings = settings | {"max_step_tokens": 128, "max_running_sequences": 16}
        self.exact_drafts = "kv_cache_dtype" not in settings
        self.engine = drafting_engine(model, head=head, **settings)
        plain = make_engine(model, speculation={"drafter": "none"}, **settings)
        self.expected = run(plain, *traffic())

    def fresh(self, overlaps, lookups=False, **capacity):
        """The same runner behind an empty scheduler."""
        engine, record = self.engine, self.engine.speculator._head_record
        engine.runner.asynchronous = overlaps
        info = replace(
            engine.worker_info, capacity=replace(engine.worker_info.capacity, **capacity)
        )
        drafters = [LookupDrafter(OutputHistory(1 << 20))] if lookups else []
        speculator = Speculator(drafters, FixedCosts(), 5)
        speculator.use_head(engine.runner, HeadRecord(record.limits, record.costs))
        shared = engine.vocabulary, engine.compile_grammar
        return Engine(info, engine.runner, engine.costs, speculator, *shared)


@pytest.fixture(scope="module", params=list(SETUPS))
def setup(request, tmp_path_factory, no_calibration):
    return Setup(tmp_path_factory.mktemp("heads"), *SETUPS[request.param])


def assert_nothing_is_held(engine):
    cache = engine.scheduler.cache
    assert not any(pool.used for pool in cache.pools)
    assert len(cache.pools) == 1 or len(cache.states.free_rows) == cache.capacity.log_rows


@by_mode
def test_answers_are_the_same_cold_and_warm_and_beside_lookups(setup, overlaps):
    engine = setup.fresh(overlaps, lookups=True)
    for _ in range(2):  # the second round hits the cache, and looks up the first one's outputs
        outputs = run(engine, *traffic())
        assert answers(outputs) == answers(setup.expected)
    assert [each.prefill.cached_tokens for each in outputs] == [48, 48, 0, 32, 0, 32, 32, 16, 16]
    head = engine.stats.drafters[engine.runner.head.limits.kind]
    assert 20 < sum(head.accepted) < sum(head.verified)
    assert_nothing_is_held(engine)


@by_mode
def test_answers_are_the_same_under_preemption_and_in_small_steps(setup, overlaps):
    groups = len(setup.engine.worker_info.capacity.windows)
    engine = setup.fresh(overlaps, blocks=10 * groups, step_tokens=23)
    doomed = make_request([5], grammar='start: "ab"', token_ids={2, 68}, min_tokens=3)
    failed, *others = run(engine, doomed, *traffic())
    assert answers(others) == answers(setup.expected)
    assert failed.deltas[0].text == "a" and "No token can follow" in failed.error.message
    assert engine.stats.preemptions and engine.stats.accepted_drafts > 20
    assert_nothing_is_held(engine)


def test_a_step_with_drafts_does_not_wait_for_the_one_before(setup, monkeypatch):
    engine = setup.fresh(overlaps=True)
    monkeypatch.setattr(engine.runner, "submit", submit := Mock(wraps=engine.runner.submit))
    wanted = [3, 8]  # one has penalties, and one a grammar
    outputs = run(engine, *(traffic()[index] for index in wanted))
    assert answers(outputs) == answers([setup.expected[index] for index in wanted])
    _, *later = [call.args[0].decodes for call in submit.call_args_list]
    assert all(each.carried for each in later) and len(later) < 30
    assert sum(len(each.head_rows) == 8 for each in later) > 4  # both rows have drafts


@by_mode
def test_drafts_are_the_oracles_after_a_hit_a_fork_and_a_failover(setup, overlaps, monkeypatch):
    """The first answer's own blocks are hit too, so they must hold what accepted drafts left."""
    engine = setup.fresh(overlaps)
    first = make_request(range(3, 23), 45, 8.0)
    [output] = run(engine, first)
    text = first.prompt + output.deltas[0].token_ids
    assert engine.stats.accepted_drafts > 15
    monkeypatch.setattr(engine.runner.head, "_draft", engine.runner.head._draft)
    record = record_drafts(engine.runner)

    forking = make_request([*text[:64], 5, 6], 6, 8.0, n=2, seed=1)
    branching = make_request([*text[:48], 9], 6, 8.0, seed=2)
    resumed = replace(first, id="resumed", resume=(Progress(tuple(text[20:53])),))
    outputs = run(engine, forking, branching, resumed)
    assert [each.prefill.cached_tokens for each in outputs[:2]] == [64, 48]
    assert outputs[2].deltas[0].token_ids == text[53:]
    requests = [forking, branching, replace(first, prompt=text[:53])]
    tolerance = 2e-3 if setup.exact_drafts else 0.15
    assert_drafts_match(record, requests, outputs, setup.oracle, tolerance, every=2)

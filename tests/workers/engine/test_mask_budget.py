"""One tenant's slow grammar beside other requests, on a simulated clock."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

from prefixserve.workers.common.protocol.requests import Beams, Tenant
from prefixserve.workers.common.protocol.worker_info import Capacity
from prefixserve.workers.engine.drafting.lookup import LookupDrafter
from prefixserve.workers.engine.sampling import grammar
from support.engines import make_request, merge
from support.fake_accounts import assert_nothing_is_held
from support.fake_runner import SIZE, FixedCosts, fake_engine
from support.oracle import Model, expected_tokens

STEP_S, TOKEN_S, SLOW_S, USUAL_S = 0.005, 0.001, 0.015, 0.0001
ROOMY = Capacity(9999, 128, 256, 4000, 4, (None,))


class Worker:
    """A fake engine. Its grammars allow every token, and their text is a mask's seconds."""

    def __init__(self, monkeypatch, overlaps=False, drafts=False, capacity=ROOMY, cpu_share=1.0):
        self.mask_s, self.outputs = 0.0, {}
        monkeypatch.setattr(grammar, "perf_counter", lambda: self.mask_s)
        monkeypatch.setattr(grammar, "thread_time", lambda: cpu_share * self.mask_s)
        monkeypatch.setattr(grammar, "LLMatcher", self._matcher_class())
        drafters = [LookupDrafter(None)] if drafts else []
        self.engine = fake_engine(capacity, drafters, FixedCosts(STEP_S, TOKEN_S))
        self.engine.runner.asynchronous = overlaps
        self.engine.compile_grammar = grammar.GrammarCompiler(SimpleNamespace, SIZE, 1.0)

    def _matcher_class(worker):
        class Matcher:
            def __init__(self, _, source, **__):
                self.seconds = float(source)

            def compute_bitmask(self):
                worker.mask_s += self.seconds
                return b"\xff" * 4

            def deep_copy(self):
                return self

            def validate_tokens(self, tokens):
                return len(tokens)

            def get_error(self):
                return ""

            consume_token = is_error = is_stopped = lambda *_: False

        return Matcher

    @property
    def now_s(self):
        steps = self.engine.runner.steps
        tokens = sum(len(chunk.tokens) for step in steps for chunk in step.chunks)
        return self.mask_s + STEP_S * len(steps) + TOKEN_S * tokens

    def add(self, tenant, mask_s=None, prompts=1, max_tokens=12, **fields):
        fields |= {"tenant": Tenant(tenant), "grammar": mask_s and str(mask_s)}
        before, requests = self.mask_s, []
        for seed in range(prompts):
            requests.append(make_request([1, 2, 3], max_tokens, seed=seed, **fields))
            self.engine.add(self.engine.prepare(requests[-1]))
        self.mask_s = before  # other threads prepare requests
        return requests

    def step(self):
        merge(self.outputs, self.engine.step())

    def finish(self, requests):
        """Return the time at which they have ended."""
        for _ in range(5000):
            if all(each.id in self.outputs and self.outputs[each.id].finished for each in requests):
                return self.now_s
            self.step()
        raise AssertionError("a request starves")

    def assert_answers_are_right(self, requests, model=None):
        self.finish(requests)
        for request in requests:
            found = [delta.token_ids for delta in self.outputs[request.id].deltas]
            model = model or Model((None,), False)
            assert found == [expected_tokens(request, at, model) for at in range(request.n)]


@pytest.mark.parametrize("tenants", [1, 4])
@pytest.mark.parametrize("mode", ["plain", "overlaps", "drafts", "beams", "busy machine"])
def test_a_neighbour_keeps_half_its_speed_beside_slow_grammars(monkeypatch, mode, tenants):
    def neighbours_seconds(mask_s):
        cpu_share = 0.1 if mode == "busy machine" else 1.0
        worker = Worker(monkeypatch, mode == "overlaps", mode == "drafts", cpu_share=cpu_share)
        heavy = []
        for tenant in range(tenants):
            heavy += worker.add(f"heavy{tenant}", mask_s, 16 // tenants, 24, n=4, temperature=1.0)
        beams = Beams(2) if mode == "beams" else None
        seconds = worker.finish(worker.add("neighbour", max_tokens=20, beams=beams))
        worker.assert_answers_are_right(heavy)
        return seconds

    assert neighbours_seconds(SLOW_S) < 2 * neighbours_seconds(None)


def test_a_debt_outlives_the_request_that_ran_it_up(monkeypatch):
    worker = Worker(monkeypatch)
    worker.add("neighbour", max_tokens=9000)
    worker.finish(worker.add("heavy", 0.2, max_tokens=2))
    steps = len(worker.engine.runner.steps)
    worker.finish(worker.add("heavy", 0.2, max_tokens=2))
    assert (len(worker.engine.runner.steps) - steps) * (STEP_S + TOKEN_S) > 0.2


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_tenants_sequences_take_equal_turns_beside_a_neighbour_that_stays(monkeypatch, overlaps):
    worker = Worker(monkeypatch, overlaps)
    worker.add("neighbour", max_tokens=9000)
    heavy = worker.add("heavy", SLOW_S, 8, 99, n=2)
    for _ in range(150):
        worker.step()
    lengths = [len(delta.token_ids) for each in heavy for delta in worker.outputs[each.id].deltas]
    assert 4 < min(lengths) >= max(lengths) - 2


@pytest.mark.parametrize("overlaps", [False, True])
def test_usual_schemas_never_sit_a_step_out(monkeypatch, overlaps):
    def steps(mask_s):
        worker = Worker(monkeypatch, overlaps)
        worker.finish(worker.add("a", mask_s, 15, n=4) + worker.add("b", mask_s, 15, n=4))
        return [len(step.chunks) for step in worker.engine.runner.steps]

    assert steps(USUAL_S) == steps(None)


def test_a_tenant_alone_loses_next_to_nothing_and_leaves_gaps_for_a_newcomer(monkeypatch):
    worker, longest_s = Worker(monkeypatch), 0.0
    worker.add("heavy", SLOW_S, 16, n=4)
    while not worker.engine.idle:
        before_s = worker.mask_s
        worker.step()
        longest_s = max(longest_s, worker.mask_s - before_s) if before_s else 0.0
    assert STEP_S * len(worker.engine.runner.steps) < 0.05 * worker.now_s
    assert longest_s < 64 * SLOW_S / 4


def test_the_engine_does_not_idle_when_every_tenant_is_in_debt(monkeypatch):
    worker = Worker(monkeypatch)
    requests = worker.add("a", 0.5) + worker.add("b", 0.5)
    for _ in range(24):
        worker.step()
    assert all(worker.outputs[each.id].finished for each in requests)


@pytest.mark.parametrize("seed", range(40))
def test_sitting_out_changes_no_answer_under_pressure_and_leaks_no_block(monkeypatch, seed):
    rng = random.Random(seed)
    model = Model(rng.choice([(None,), (None, 5)]), rng.random() < 0.5)
    capacity = Capacity(99, 12, rng.choice([5, 64]), rng.choice([40, 400]), 4, model.windows)
    if model.recurrent:
        capacity = replace(capacity, states=rng.choice([6, 50]), log_rows=40)
    worker, requests = Worker(monkeypatch, rng.random() < 0.5, rng.random() < 0.5, capacity), []
    for _ in range(8):
        mask_s = rng.choice([None, USUAL_S, SLOW_S, 0.1])
        requests += worker.add(rng.choice("abc"), mask_s, n=rng.randint(1, 3), temperature=1.0)
        worker.step()
    worker.assert_answers_are_right(requests, model)
    assert_nothing_is_held(worker.engine.scheduler.cache, capacity)

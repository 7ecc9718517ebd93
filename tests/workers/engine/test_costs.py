import random
from types import SimpleNamespace

import pytest

from prefixserve.workers.common.protocol.worker_info import Capacity
from prefixserve.workers.engine import warmup
from prefixserve.workers.engine.step_costs import StepCosts, StepWork


def test_step_costs_learn_a_machine_that_is_slower_than_at_calibration():
    def seconds(work):
        return 5e-3 + 4e-4 * max(0, work.tokens - 8) + 1e-7 * work.pairs + 1e-6 * work.context

    rng = random.Random(0)

    def work():
        tokens = rng.choice([1, 2, 4, 8, 16, 64, 300])
        return StepWork(tokens, rng.randint(1, tokens), rng.randrange(10**5), rng.randrange(10**4))

    costs = StepCosts((each, seconds(each)) for each in [work() for _ in range(14)])
    for _ in range(600):
        each = work()
        costs.observe(each, 2 * seconds(each) * (20 if rng.random() < 0.02 else 1))
    for each in [work() for _ in range(20)]:
        assert costs.seconds(each) == pytest.approx(2 * seconds(each), rel=0.1)
    assert costs.draft_seconds(2, 0) < 2e-4 < 6e-4 < costs.draft_seconds(20, 0)


def test_with_experts_the_first_drafts_cost_the_most():
    def seconds(tokens):
        return 7e-3 + max(0.064 * (1 - 0.75**tokens), 2e-3 * tokens)

    counts = [1, 2, 4, 8, 16, 32, 256, 1024]
    costs = StepCosts([(StepWork(tokens), seconds(tokens)) for tokens in counts], experts=True)
    assert costs.draft_seconds(1, 0) == pytest.approx(seconds(2) - seconds(1), rel=0.1)
    for tokens in counts:
        assert costs.seconds(StepWork(tokens)) == pytest.approx(seconds(tokens), rel=0.1)


def test_a_padded_step_costs_what_its_bucket_does():
    padded = {1: 1, 2: 4, 4: 4, 5: 16, 16: 16, 17: 64, 40: 64, 65: 65, 300: 300}
    works = [(StepWork(tokens), 5e-3 + 1e-4 * size) for tokens, size in padded.items()]
    costs = StepCosts(works, buckets=(64, 1, 16, 4))
    for tokens, size in {3: 4, 9: 16, 64: 64, 100: 100}.items():
        assert costs.seconds(StepWork(tokens)) == pytest.approx(5e-3 + 1e-4 * size, rel=0.01)


def cpu_seconds(work):
    return 9e-3 + 2e-3 * work.tokens + 7e-7 * work.pairs + 2.5e-6 * work.context


def calibrated(slowdown=1):
    works = [StepWork(n, n, 0, c) for n in (1, 4, 8, 32) for c in (16, 8000)]
    works += [
        StepWork(n, 1, n * (start + n // 2), start) for n in (32, 1024) for start in (0, 2048)
    ]
    return StepCosts((work, slowdown * cpu_seconds(work)) for work in works)


def test_costly_beam_searches_do_not_make_prompts_look_slow():
    costs, beams = calibrated(), StepWork(96, 96, 0, 5000)
    for _ in range(200):
        costs.observe(beams, 3 * cpu_seconds(beams))
    assert costs.seconds(beams) == pytest.approx(3 * cpu_seconds(beams), rel=0.1)
    assert (costs.rates.token_s, costs.rates.pair_s) == pytest.approx((2e-3, 7e-7), rel=0.05)


def test_one_long_prompt_corrects_a_calibration_on_a_busy_machine():
    costs = calibrated(slowdown=3)
    for start in range(0, 6000, 512):
        chunk = StepWork(512, 0, 511 * (start + 256), start)
        costs.observe(chunk, cpu_seconds(chunk))
    assert (costs.rates.token_s, costs.rates.pair_s) == pytest.approx((2e-3, 7e-7), rel=0.15)


def test_the_first_use_of_the_caches_memory_is_not_taken_for_the_cost_of_context(monkeypatch):
    machine = SimpleNamespace(now=0.0, touched=0)

    def submit(step):
        work = StepWork.of(step)
        fresh, machine.touched = work.context - machine.touched, max(work.context, machine.touched)
        machine.now += 1e-2 + 5e-4 * work.tokens + 1e-6 * work.context + 4e-5 * max(fresh, 0)
        return SimpleNamespace(result=lambda: None)

    monkeypatch.setattr(warmup, "perf_counter", lambda: machine.now)
    capacity = Capacity(4096, sequences=256, step_tokens=512, blocks=4096, block_size=16)
    costs = warmup.calibrate(SimpleNamespace(submit=submit), capacity, 100, False, ())
    assert costs.rates.context_s == pytest.approx(1e-6, rel=0.1)

import random

import pytest

from prefixserve.workers.engine.costs import StepCosts, Work


def test_step_costs_learn_a_machine_that_is_slower_than_at_calibration():
    def seconds(work):
        return 5e-3 + 4e-4 * max(0, work.tokens - 8) + 1e-7 * work.pairs + 1e-6 * work.context

    rng = random.Random(0)

    def work():
        tokens = rng.choice([1, 2, 4, 8, 16, 64, 300])
        return Work(tokens, rng.randint(1, tokens), rng.randrange(10**5), rng.randrange(10**4))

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
    costs = StepCosts([(Work(tokens), seconds(tokens)) for tokens in counts], experts=True)
    assert costs.draft_seconds(1, 0) == pytest.approx(seconds(2) - seconds(1), rel=0.1)
    for tokens in counts:
        assert costs.seconds(Work(tokens)) == pytest.approx(seconds(tokens), rel=0.1)

"""The shared cost model and fairness arithmetic, against sums taken one token at a time."""

from itertools import product

import pytest

from prefixserve.workers.common.costs import prefill_seconds, prefill_tokens_within
from prefixserve.workers.common.fairness import tokens_served_meanwhile
from prefixserve.workers.common.protocol.events import Rates


@pytest.mark.parametrize(("pair_s", "start"), list(product([0, 1e-3, 0.5], [0, 1, 700])))
def test_a_prefills_time_and_its_inverse_agree_with_a_sum_over_its_tokens(pair_s, start):
    rates = Rates(step_s=9, token_s=0.02, pair_s=pair_s, context_s=9)
    total_s = 0.0
    for count in range(50):
        assert prefill_seconds(rates, start, start + count) == pytest.approx(total_s)
        assert prefill_tokens_within(rates, start, start + 60, total_s + 0.01) == count
        total_s += 0.02 + (start + count) * pair_s


def test_other_queues_are_served_by_weight_until_they_are_empty():
    queues = [(1000, 1), (1000, 4), (30, 2)]
    assert tokens_served_meanwhile(100, 2, queues) == 50 + 200 + 30

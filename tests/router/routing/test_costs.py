"""The default policy's price in seconds, worked out by hand, so that every weight is pinned.

Three workers, so a second of prefill costs later requests 1 + 180 / (3 + 12) = 13. A step takes
1 s and 0.01 s for each token, and feeds at most 100. The prompt has 100 tokens.
"""

import pytest

from prefixserve.router.routing.ledger import RoutingRequest, WorkerLedger
from prefixserve.router.routing.policies import Candidate, RoutingContext, predicted_time
from prefixserve.router.routing.reuse import Reuse
from prefixserve.workers.common.protocol.events import Rates
from support.routing import load


def worker(cached=0, foreign=False, **fields):
    fields = {"rates": Rates(1, 0.01, 0, 0), "step_tokens": 100} | fields
    return Candidate("w", Reuse(cached, cached), load(**fields), WorkerLedger(), foreign)


def price(first=None, others=(0, 0), prompt=100, adapter=None, sharers=0, remaining=0):
    candidates = [first or worker(), *map(worker, others)]
    routing_request = RoutingRequest("r", (), prompt, adapter=adapter)
    context = RoutingContext(routing_request, candidates, 10, 20, sharers, 50, remaining)
    return predicted_time(context)[0]


# The first token, the time per token, later requests, and then what the case adds.
IDLE = 3 + 12 * 1.01 + 13 * 1
HALF_CACHED = 2 + 12 * 1.01 + 13 * 0.5
COPY = IDLE - HALF_CACHED
PRICES = {
    "an idle worker": ({}, IDLE),
    "a cached half": ({"first": worker(cached=50)}, HALF_CACHED),
    "a wait beyond three full steps": ({"prompt": 200}, 5 + 12 * 1.01 + 13 * 2 + 4 * 2),
    "ten sequences to stall": (
        {"first": worker(decoding=10)},
        3.2 + 12 * 1.11 + 13 + 4 * 0.2 + 0.14 * 10 * 2,
    ),
    "a prompt whose last step has room for half of this one": (
        {"first": worker(prefill_tokens=150, prefilling=frozenset({"other"}))},
        6 + 12 * 1.02 + 13 + 4 * 3 + 0.14 * 2 + 2 * 0.5,
    ),
    "a long prompt to pass after one step": (
        {"first": worker(prefill_tokens=300, prefilling=frozenset({"other"})), "prompt": 20},
        5.4 + 12 * 1.02 + 13 * 0.2 + 4 * 2.4 + 0.14 * 0.4,
    ),
    "two more steps until a sequence ends": (
        {"first": worker(running=10, decoding=10, max_sequences=10)},
        5.4 + 12 * 1.11 + 13 + 4 * 2.4 + 0.14 * 10 * 2,
    ),
    "two more steps until ten blocks are free": (
        {"first": worker(running=10, blocks_used=100, blocks_total=100)},
        5 + 12 * 1.01 + 13 + 4 * 2,
    ),
    "one block short, until one of two requests ends": (
        {"first": worker(running=2, blocks_used=91, blocks_total=100)},
        13 + 12 * 1.01 + 13 + 4 * 10,
    ),
    "the same among answers that have 60 tokens left": (
        {"first": worker(running=2, blocks_used=91, blocks_total=100), "remaining": 60},
        33 + 12 * 1.01 + 13 + 4 * 30,
    ),
    "an adapter to load": ({"adapter": b"lora"}, 3.05 + 12 * 1.01 + 13 * 1.05 + 4 * 0.05),
    "attention over 4,950 pairs and 100 tokens of context": (
        {"first": worker(rates=Rates(1, 0.01, 1e-4, 1e-3))},
        3.495 + 12 * 1.11 + 13 * 1.495 * 2 / 2.495 + 4 * 0.495,
    ),
    "half the speed": ({"first": worker(rates=Rates(2, 0.02, 0, 0))}, 6 + 12 * 2.02 + 13 * 2 / 2),
    "a fleet of six": ({"others": [0] * 5}, 3 + 12 * 1.01 + 11),
    "another router's worker": ({"first": worker(foreign=True)}, IDLE + 8 * 0.5 + 5 * 1),
    "a copy for four users": ({"others": (50, 0), "sharers": 4}, HALF_CACHED + COPY / 2),
    "a copy for eight users": ({"others": (50, 0), "sharers": 8}, HALF_CACHED + COPY / 9),
    "a third copy": ({"others": (50, 50), "sharers": 8}, HALF_CACHED + COPY / (1 + 8**0.5)),
}


@pytest.mark.parametrize("case", PRICES)
def test_the_default_policy_prices(case):
    arguments, seconds = PRICES[case]
    assert price(**arguments) == pytest.approx(seconds)

"""Reports and requests for tests of the balancer. A block's name is its prefix, spelled out."""

from dataclasses import replace
from itertools import count
from random import Random

from prefixserve.router.routing.balancer import Balancer
from prefixserve.router.routing.ledger import RoutingRequest
from prefixserve.router.routing.policies import predicted_time
from prefixserve.workers.common.protocol.events import CacheEvents, Load, Rates, Report

BLOCK = 512
RATES = Rates(step_s=6e-3, token_s=25e-6, pair_s=0.9e-9, context_s=45e-9)
IDLE = Load(0, 0, 0, 0, 0, 0, blocks_used=0, blocks_total=1000, rates=RATES)

_ids = count()


def blocks(text):
    """One block for each letter."""
    return tuple(text[: end + 1].encode() for end in range(len(text)))


def routing_request(text, **fields):
    """The letters' blocks, and 100 tokens more."""
    return RoutingRequest(f"r{next(_ids)}", blocks(text), len(text) * BLOCK + 100, **fields)


def load(**fields):
    return replace(IDLE, **fields)


def queue(tokens, **fields):
    """The load of one request with that much to prefill."""
    fields = {"prefilling": frozenset({"other"})} | fields
    return load(running=1, prefill_tokens=tokens, prefill_pairs=tokens**2 // 2, **fields)


def decoding(sequences, tokens_each, **fields):
    context = sequences * tokens_each
    return load(running=sequences, decoding=sequences, context_tokens=context, **fields)


def report(worker, stored=(), removed=(), load=IDLE):
    return Report(worker, CacheEvents(tuple(stored), tuple(removed)), load)


def make_balancer(workers, policy=predicted_time, seed=0):
    """`workers` maps each id to the text that it holds, or to that and its load."""
    balancer = Balancer(policy, BLOCK, Random(seed))
    for worker, state in workers.items():
        text, its_load = (state, IDLE) if isinstance(state, str) else state
        balancer.add_worker(worker)
        balancer.apply(report(worker, blocks(text), load=its_load))
    return balancer

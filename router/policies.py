"""A policy prices a request at each worker. The cheapest gets it, and ties are broken at random."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from ..workers.protocol.events import Load
from .ledger import Booking, Demand, prefill_pairs


class Candidate(NamedTuple):
    worker_id: str
    cached_tokens: int
    load: Load
    bookings: Collection[Booking]  # this router's
    last_turn: int  # rises with each booking of this router; 0 if the worker has had none


class Situation(NamedTuple):
    demand: Demand
    candidates: Sequence[Candidate]
    block_size: int
    output_tokens: float  # expected


Policy = Callable[[Situation], Sequence[float]]


def round_robin(situation: Situation) -> list[float]:
    return [candidate.last_turn for candidate in situation.candidates]


def least_loaded(situation: Situation) -> list[float]:
    return [candidate.load.running + candidate.load.waiting for candidate in situation.candidates]


def predicted_time(situation: Situation) -> list[float]:
    return [_seconds(situation, candidate) for candidate in situation.candidates]


def _seconds(situation: Situation, candidate: Candidate) -> float:
    load, rates = candidate.load, candidate.load.rates
    prompt, cached = situation.demand.prompt_tokens, candidate.cached_tokens
    wait_s = load.prefill_tokens * rates.token_s + load.prefill_pairs * rates.pair_s
    own_s = (prompt - cached) * rates.token_s + prefill_pairs(cached, prompt) * rates.pair_s
    return wait_s + 4 * own_s + rates.step_s + load.context_tokens * rates.context_s


POLICIES: dict[str, Policy] = {
    policy.__name__: policy for policy in (predicted_time, least_loaded, round_robin)
}

"""A policy prices a request at each worker. The cheapest gets it, and ties are broken at random."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...workers.common.protocol.events import Load
from .estimates import backlog_s, compute_s, decode_step_s, first_step_s, prefill_pairs
from .ledger import RoutingRequest, WorkerLoad
from .reuse import Reuse

# What a second of delay to someone else, or of another kind, weighs against one of this request's
# own wait. They were fitted together in the simulator, and hold no machine's speed.
LATE_WEIGHT = 4.0  # extra, for the wait beyond `LATE_STEPS` full steps
LATE_STEPS = 3
BATCHMATE_WEIGHT = 2.0  # for each prompt whose last step this one lengthens
STALL_WEIGHT = 0.14  # for each sequence whose decoding waits for a prefill
TOKEN_TIME_WEIGHT = 12  # for the time between this request's own tokens
UNSEEN_WEIGHT = 8.0  # for what other routers have probably just sent
FOREIGN_WEIGHT = 5.0  # extra, for a prefill on another router's share of the workers
LATER_WEIGHT = 180  # for the requests still to come, over the fleet's size plus `LATER_WORKERS`
LATER_WORKERS = 12

HOT_SHARERS = 4  # so many users of a prefix that one worker holds pay for half of a copy
ADAPTER_LOAD_S = 0.05
PASSING_RATIO = 4  # as between the classes of a worker's admission policy


class Candidate(NamedTuple):
    worker_id: str
    reuse: Reuse
    load: Load
    account: WorkerLoad
    foreign: bool  # in another router's share of the workers
    wanted_blocks: int = 0  # by this router's prompts in flight there, and this one
    copying_tokens: int = 0  # of the prefix that it is still computing, though another has them


class RoutingContext(NamedTuple):
    routing_request: RoutingRequest
    candidates: Sequence[Candidate]
    block_size: int
    output_tokens: float  # of a typical answer
    sharers: int  # recent or current requests that use the longest match
    unseen_tokens: float  # typically on their way from another router to one of its workers


Policy = Callable[[RoutingContext], Sequence[float]]


def round_robin(context: RoutingContext) -> list[float]:
    return [candidate.account.last_turn for candidate in context.candidates]


def least_loaded(context: RoutingContext) -> list[float]:
    return [candidate.load.running + candidate.load.waiting for candidate in context.candidates]


def predicted_time(context: RoutingContext) -> list[float]:
    """Recomputing or fetching a popular prefix makes a copy, whose later users share the cost."""
    longest = max(candidate.reuse.own_tokens for candidate in context.candidates)
    copies = sum([candidate.reuse.own_tokens == longest for candidate in context.candidates])
    own_share = 1 / (1 + (context.sharers / HOT_SHARERS / copies**0.5) ** 3)
    colds_s = [_cold_s(context.routing_request, candidate.load) for candidate in context.candidates]
    costs, fastest_s = [], min(colds_s)
    for candidate, cold_s in zip(context.candidates, colds_s, strict=True):
        speed = fastest_s / cold_s
        cost_s = _cost_s(context, candidate, candidate.reuse, speed)
        if context.sharers and (candidate.reuse.own_tokens < longest or candidate.copying_tokens):
            warm_s = _cost_s(context, _copied(candidate), Reuse(longest, longest), speed)
            cost_s = warm_s + own_share * (cost_s - warm_s)
        costs.append(cost_s)
    return costs


def _copied(candidate: Candidate) -> Candidate:
    """Without the copy that it has begun. To wait for a copy is to share its cost, too."""
    load, end = candidate.load, candidate.reuse.own_tokens
    if not (tokens := min(candidate.copying_tokens, load.prefill_tokens)):
        return candidate
    pairs = max(0, load.prefill_pairs - prefill_pairs(end - tokens, end))
    load = replace(load, prefill_tokens=load.prefill_tokens - tokens, prefill_pairs=pairs)
    return candidate._replace(load=load)


def _cost_s(context: RoutingContext, candidate: Candidate, reuse: Reuse, speed: float) -> float:
    """`speed` is relative to the fastest worker: a slow one's time is worth less to others."""
    routing_request, load, rates = context.routing_request, candidate.load, candidate.load.rates
    new_tokens = routing_request.prompt_tokens - reuse.tokens
    prefill_s = compute_s(rates, reuse.tokens, routing_request.prompt_tokens)
    if routing_request.adapter and routing_request.adapter not in load.adapters:
        prefill_s += ADAPTER_LOAD_S
    queue_s = backlog_s(load)
    loaded_s = reuse.load_s and load.loading_s + reuse.load_s
    full_step_s = load.step_tokens * rates.token_s
    step_s = decode_step_s(rates, load.decoding, load.context_tokens)
    steps = 1 + (load.prefill_tokens + new_tokens) / load.step_tokens
    until_room = _steps_until_room(context, candidate, new_tokens)
    turn_s = queue_s if until_room else _turn_s(load, new_tokens)
    first_token_s = max(turn_s, loaded_s) + prefill_s + (steps + until_room) * step_s
    late_s = max(0.0, first_token_s - LATE_STEPS * full_step_s)

    sequences = load.decoding + len(load.prefilling)
    context_tokens = load.context_tokens + load.prefill_tokens + routing_request.prompt_tokens
    token_time_s = decode_step_s(rates, sequences + routing_request.num_sequences, context_tokens)
    # A sequence that is about to finish, or is already being stalled, feels a stall the most.
    stalled_s = sequences * (prefill_s + min(prefill_s, full_step_s)) + load.decoding * queue_s
    batched_s = len(load.prefilling) * prefill_s * min(1, _last_step_room(candidate) / new_tokens)
    cost_s = (
        first_token_s
        + LATE_WEIGHT * late_s
        + TOKEN_TIME_WEIGHT * token_time_s
        + STALL_WEIGHT * stalled_s
        + BATCHMATE_WEIGHT * batched_s
        + _later_requests(len(context.candidates)) * prefill_s * speed
    )
    if candidate.foreign:
        unseen_s = context.unseen_tokens * rates.token_s
        cost_s += UNSEEN_WEIGHT * unseen_s + FOREIGN_WEIGHT * prefill_s
    return cost_s


def _turn_s(load: Load, new_tokens: int) -> float:
    """A short prompt passes a lone long one after the step under way. A queue limits passing."""
    is_short = PASSING_RATIO * new_tokens <= min(load.prefill_tokens, load.step_tokens)
    return first_step_s(load) if is_short and len(load.prefilling) == 1 else backlog_s(load)


def _cold_s(routing_request: RoutingRequest, load: Load) -> float:
    steps = routing_request.prompt_tokens / load.step_tokens
    return max(
        1e-9, compute_s(load.rates, 0, routing_request.prompt_tokens) + steps * load.rates.step_s
    )


def _later_requests(workers: int) -> float:
    """What a prefill costs those still to come. In a large fleet they can go elsewhere."""
    return 1 + LATER_WEIGHT / (workers + LATER_WORKERS)


def _steps_until_room(context: RoutingContext, candidate: Candidate, new_tokens: int) -> float:
    """Until enough of what runs there has finished to free this request's blocks and slots."""
    load = candidate.load
    wanted = load.blocks_used + (load.prefill_tokens + new_tokens) / context.block_size
    blocks_short = max(wanted, candidate.wanted_blocks) - load.blocks_total
    slots_short = (
        load.decoding
        + len(load.prefilling)
        + context.routing_request.num_sequences
        - load.max_sequences
    )
    turnovers = max(0.0, blocks_short / max(1, load.blocks_used), slots_short / load.max_sequences)
    return turnovers * context.output_tokens


def _last_step_room(candidate: Candidate) -> int:
    """Tokens that would join the backlog's last step. A report's first step has already begun."""
    load, unreported = candidate.load, candidate.account.unreported_tokens
    unscheduled = max(0, load.prefill_tokens - unreported - load.step_tokens) + unreported
    return -unscheduled % load.step_tokens


POLICIES: dict[str, Policy] = {
    policy.__name__: policy for policy in (predicted_time, least_loaded, round_robin)
}

"""The routing policies, each of which gives a request a cost at every worker.

The balancer sends the request to the cheapest worker, and breaks ties at random.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import ceil
from typing import NamedTuple

from ...workers.common.costs import prefill_pairs, prefill_seconds, step_seconds
from ...workers.common.protocol.events import Load
from .estimates import backlog_s, first_step_s
from .ledger import RoutingRequest, WorkerLedger
from .reuse import Reuse

# `predicted_time` adds up several kinds of delay. Each weight says what a second of one kind counts
# for, against a second of the request's own wait for its first token. The weights were fitted
# together in the simulator. They are ratios, so they do not depend on a machine's speed.
LATE_WEIGHT = 4.0  # added for the part of the wait that is beyond `LATE_STEPS` full steps
LATE_STEPS = 3
BATCHMATE_WEIGHT = 2.0  # for each other prompt whose last step this prompt lengthens
STALL_WEIGHT = 0.14  # for each sequence whose decoding waits for a prefill
TOKEN_TIME_WEIGHT = 12  # for the time between this request's own tokens
UNSEEN_WEIGHT = 8.0  # for the prompts that other routers have probably just sent
FOREIGN_WEIGHT = 5.0  # added for a prefill on a worker that another router prefers
# This weighs the delay that a prefill causes to requests that have not arrived yet. It is divided
# by the number of workers plus `LATER_WORKERS`.
LATER_WEIGHT = 180
LATER_WORKERS = 12

# If one worker holds a prefix that this many requests use, a request pays for half of a new copy.
HOT_SHARERS = 4
ADAPTER_LOAD_S = 0.05  # the assumed time to load an adapter that is not resident
# A worker's admission policy lets a prompt overtake one that is this many times as long.
PASSING_RATIO = 4


class Candidate(NamedTuple):
    """A worker that could take the request."""

    worker_id: str
    reuse: Reuse
    load: Load
    ledger: WorkerLedger
    foreign: bool  # whether the worker is in another router's partition of the fleet
    wanted_blocks: int = 0  # the blocks of this prompt and of this router's others in flight there
    # The tokens of the prefix that this worker is still computing, though another stores them.
    copying_tokens: int = 0


class RoutingContext(NamedTuple):
    """All that a policy may read to price one request."""

    routing_request: RoutingRequest
    candidates: Sequence[Candidate]
    block_size: int
    output_tokens: float  # the length of a typical answer
    sharers: int  # how many recent or current requests use this request's longest match
    # An estimate of the prompt tokens that another router has sent to one of the workers that it
    # prefers, and that no report shows yet.
    unseen_tokens: float
    remaining_tokens: float = 0.0  # how many more tokens an answer in progress typically has


Policy = Callable[[RoutingContext], Sequence[float]]
"""Returns a cost for each of the context's candidates, in their order."""


def round_robin(context: RoutingContext) -> list[float]:
    """Prefer the worker that this router has gone longest without choosing."""
    return [candidate.ledger.last_turn for candidate in context.candidates]


def least_loaded(context: RoutingContext) -> list[float]:
    """Prefer the worker with the fewest requests."""
    return [candidate.load.running + candidate.load.waiting for candidate in context.candidates]


def predicted_time(context: RoutingContext) -> list[float]:
    """Prefer the worker at which the request costs the least time, its own and other requests'.

    Recomputing or fetching a popular prefix makes a copy that later requests will use too. So the
    request pays only a fraction of the copy's cost, which lets a hot prefix spread over the fleet.
    """
    longest = max(candidate.reuse.own_tokens for candidate in context.candidates)
    copies = sum([candidate.reuse.own_tokens == longest for candidate in context.candidates])
    own_fraction = 1 / (1 + (context.sharers / HOT_SHARERS / copies**0.5) ** 3)
    uncached_times_s = [
        _uncached_s(context.routing_request, candidate.load) for candidate in context.candidates
    ]
    fastest_s = min(uncached_times_s)
    costs = []
    for candidate, uncached_s in zip(context.candidates, uncached_times_s, strict=True):
        speed = fastest_s / uncached_s
        cost_s = _cost_s(context, candidate, candidate.reuse, speed)
        if context.sharers and (candidate.reuse.own_tokens < longest or candidate.copying_tokens):
            warm_s = _cost_s(context, _without_copy(candidate), Reuse(longest, longest), speed)
            cost_s = warm_s + own_fraction * (cost_s - warm_s)
        costs.append(cost_s)
    return costs


def _without_copy(candidate: Candidate) -> Candidate:
    """Return the candidate without the load of a copy of the prefix that it has begun.

    Waiting for that copy then counts as part of the copy's cost, which all its users share.
    """
    load = candidate.load
    end = candidate.reuse.own_tokens
    tokens = min(candidate.copying_tokens, load.prefill_tokens)
    if not tokens:
        return candidate
    pairs = max(0, load.prefill_pairs - prefill_pairs(end - tokens, end))
    load = replace(load, prefill_tokens=load.prefill_tokens - tokens, prefill_pairs=pairs)
    return candidate._replace(load=load)


def _cost_s(context: RoutingContext, candidate: Candidate, reuse: Reuse, speed: float) -> float:
    """Return the weighted sum of the delays that the request would suffer and cause at a worker.

    `speed` is relative to the fastest worker, since a slow worker's time is worth less to others.
    """
    request = context.routing_request
    load = candidate.load
    rates = load.rates
    new_tokens = request.prompt_tokens - reuse.tokens
    prefill_s = prefill_seconds(rates, reuse.tokens, request.prompt_tokens)
    if request.adapter and request.adapter not in load.adapters:
        prefill_s += ADAPTER_LOAD_S
    queue_s = backlog_s(load)
    full_step_s = load.step_tokens * rates.token_s

    # The request's own time to its first token. Its prefix loads while it waits in the queue.
    loaded_s = load.loading_s + reuse.load_s if reuse.load_s else 0.0
    step_s = step_seconds(rates, load.decoding, context_tokens=load.context_tokens)
    steps = 1 + (load.prefill_tokens + new_tokens) / load.step_tokens
    admission_steps = _steps_until_admitted(context, candidate, new_tokens)
    wait_s = queue_s if admission_steps else _wait_s(load, new_tokens)
    first_token_s = max(wait_s, loaded_s) + prefill_s + (steps + admission_steps) * step_s
    late_s = max(0.0, first_token_s - LATE_STEPS * full_step_s)

    # The request's own time per token, once the prompts that wait now are decoding too.
    sequences = load.decoding + len(load.prefilling)
    context_tokens = load.context_tokens + load.prefill_tokens + request.prompt_tokens
    token_time_s = step_seconds(
        rates, sequences + request.num_sequences, context_tokens=context_tokens
    )

    # The delay to other requests. A stall matters most to a sequence that is about to finish, or
    # that is being stalled already.
    stalled_s = sequences * (prefill_s + min(prefill_s, full_step_s)) + load.decoding * queue_s
    batched_fraction = min(1, _last_step_spare_tokens(candidate) / new_tokens)
    batched_s = len(load.prefilling) * prefill_s * batched_fraction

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


def _wait_s(load: Load, new_tokens: int) -> float:
    """Return how long a new prompt waits for the prompts that are at the worker already.

    A short prompt overtakes a single long one after the current step. Behind several prompts it is
    assumed to wait for them all, because a worker limits how far prompts are overtaken.
    """
    is_short = PASSING_RATIO * new_tokens <= min(load.prefill_tokens, load.step_tokens)
    return first_step_s(load) if is_short and len(load.prefilling) == 1 else backlog_s(load)


def _uncached_s(routing_request: RoutingRequest, load: Load) -> float:
    """Return the time that a worker would take for the whole prompt, with no cache or queue."""
    steps = routing_request.prompt_tokens / load.step_tokens
    return max(
        1e-9,
        prefill_seconds(load.rates, 0, routing_request.prompt_tokens) + steps * load.rates.step_s,
    )


def _later_requests(workers: int) -> float:
    """Return what a second of prefill costs future requests. A large fleet lets them avoid it."""
    return 1 + LATER_WEIGHT / (workers + LATER_WORKERS)


def _steps_until_admitted(context: RoutingContext, candidate: Candidate, new_tokens: int) -> float:
    """Return how many steps pass until the worker has free blocks and sequences for the request."""
    load = candidate.load
    wanted = load.blocks_used + (load.prefill_tokens + new_tokens) / context.block_size
    # Beyond its prompt's full blocks, each request has a partial block and a part of its answer.
    answer_blocks = 1 + context.output_tokens / 2 / context.block_size
    wanted_here = candidate.wanted_blocks + (load.running + 1) * answer_blocks
    blocks_short = max(wanted, wanted_here) - load.blocks_total
    slots_short = (
        load.decoding
        + len(load.prefilling)
        + context.routing_request.num_sequences
        - load.max_sequences
    )
    # One turnover replaces all that runs there, and takes as many steps as a typical answer.
    turnovers = max(0.0, blocks_short / max(1, load.blocks_used), slots_short / load.max_sequences)
    # However little is short, a whole request has to end. And those that are running have more left
    # than a typical answer if lengths vary widely, since long answers run for longer.
    running = max(1, load.running)
    endings = ceil(turnovers * running)
    return endings / running * max(context.output_tokens, context.remaining_tokens)


def _last_step_spare_tokens(candidate: Candidate) -> int:
    """Return how many more tokens would fit in the step that ends the worker's prefill backlog.

    The first step of a reported backlog has begun already, so nothing can join that step.
    """
    load = candidate.load
    unreported = candidate.ledger.unreported_tokens
    unscheduled = max(0, load.prefill_tokens - unreported - load.step_tokens) + unreported
    return -unscheduled % load.step_tokens


POLICIES: dict[str, Policy] = {
    policy.__name__: policy for policy in (predicted_time, least_loaded, round_robin)
}

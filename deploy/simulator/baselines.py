"""Published routing rules, rewritten from their descriptions. None is its project's own code."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from random import Random

from ...router.routing.policies import POLICIES, Policy, RoutingContext, least_loaded

LLM_D_MATCH = 0.8
LLM_D_PATIENCE_S = 2.0
RAY_MATCH = 0.1

# Costs from the share of the prompt that each worker was sent before, and its remembered blocks.
Rule = Callable[[RoutingContext, list[float], list[int]], Sequence[float]]


class PastPrompts:
    """For routers that get no cache events, and take a worker to hold all that it was sent."""

    def __init__(self, rule: Rule, rng: Random) -> None:
        self._rule = rule
        self._rng = rng
        self._sent: defaultdict[str, set[bytes]] = defaultdict(set)

    def __call__(self, context: RoutingContext) -> list[float]:
        routing_request = context.routing_request
        sent = [self._sent[candidate.worker_id] for candidate in context.candidates]
        depths = [
            len(list(takewhile(blocks.__contains__, routing_request.hashes))) for blocks in sent
        ]
        matches = [depth * context.block_size / routing_request.prompt_tokens for depth in depths]
        costs = self._rule(context, matches, [len(blocks) for blocks in sent])
        chosen = min(range(len(sent)), key=lambda at: (costs[at], self._rng.random()))
        sent[chosen].update(routing_request.hashes)
        return [at != chosen for at in range(len(sent))]


def after_ray(context: RoutingContext, matches: list[float], sizes: list[int]) -> Sequence[float]:
    return [-match for match in matches] if max(matches) >= RAY_MATCH else sizes


def after_sglang(
    context: RoutingContext,
    matches: list[float],
    sizes: list[int],
    gap: int = 64,
    ratio: float = 1.5,
    threshold: float = 0.3,
) -> list[float]:
    loads = least_loaded(context)
    imbalanced = max(loads) - min(loads) > gap and max(loads) > ratio * min(loads)
    return loads if imbalanced or max(matches) <= threshold else [-match for match in matches]


def after_llm_d(context: RoutingContext) -> list[float]:
    candidates, enough = context.candidates, LLM_D_MATCH * context.routing_request.prompt_tokens
    waits_s = [c.load.prefill_tokens * c.load.rates.token_s for c in candidates]
    longest_s = min(waits_s) + LLM_D_PATIENCE_S
    kept = [
        candidate.reuse.own_tokens >= enough and wait_s <= longest_s
        for candidate, wait_s in zip(candidates, waits_s, strict=True)
    ]
    any_kept = any(kept)
    return [
        candidate.load.prefill_tokens if keep or not any_kept else float("inf")
        for candidate, keep in zip(candidates, kept, strict=True)
    ]


def after_dynamo(context: RoutingContext) -> list[float]:
    routing_request = context.routing_request
    return [
        (c.load.prefill_tokens + routing_request.prompt_tokens - c.reuse.own_tokens)
        / context.block_size
        + len(
            set(routing_request.hashes).union(
                *[reservation.routing_request.hashes for reservation in c.ledger.reservations]
            )
        )
        for c in context.candidates
    ]


def after_lmetric(context: RoutingContext) -> list[float]:
    return [
        (c.load.prefill_tokens + context.routing_request.prompt_tokens - c.reuse.own_tokens)
        * (c.load.running + c.load.waiting + 1)
        for c in context.candidates
    ]


_REMEMBERING: dict[str, Rule] = {
    "after_ray": after_ray,
    "after_sglang": after_sglang,
    "after_sglang_tuned": partial(after_sglang, gap=16, threshold=0.7),
}
_STATELESS: dict[str, Policy] = {
    policy.__name__: policy for policy in (after_llm_d, after_dynamo, after_lmetric)
}
POLICY_NAMES = (*POLICIES, *_REMEMBERING, *_STATELESS)


def make_policy(name: str, rng: Random) -> Policy:
    if name in _REMEMBERING:
        return PastPrompts(_REMEMBERING[name], rng)
    return (POLICIES | _STATELESS)[name]

"""Published routing rules to compare with, rewritten from their descriptions.

None is its project's own code. `after_ray` is the rule modelled after Ray Serve's, and so on.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from random import Random

from ...router.routing.policies import POLICIES, Candidate, Policy, RoutingContext, least_loaded

LLM_D_MATCH = 0.8  # the fraction of the prompt that counts as a good match
# A worker is too busy if its wait exceeds the shortest wait by more than this.
LLM_D_PATIENCE_S = 2.0
RAY_MATCH = 0.1  # a match of a smaller fraction of the prompt is ignored

# A rule returns a cost for each worker. Besides the context, it gets the fraction of the prompt
# that each worker was sent before, and how many distinct blocks each worker has been sent in all.
Rule = Callable[[RoutingContext, list[float], list[int]], Sequence[float]]


class PastPrompts:
    """Runs a rule for a router without cache events, which assumes that workers never evict.

    It makes the choice itself, so that it can remember which worker was sent the prompt.
    """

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
        chosen = min(range(len(sent)), key=lambda index: (costs[index], self._rng.random()))
        sent[chosen].update(routing_request.hashes)
        return [0 if index == chosen else 1 for index in range(len(sent))]


def after_ray(context: RoutingContext, matches: list[float], sizes: list[int]) -> Sequence[float]:
    """Prefer the longest match or, if all are poor, the worker that has been sent the least."""
    return [-match for match in matches] if max(matches) >= RAY_MATCH else sizes


def after_sglang(
    context: RoutingContext,
    matches: list[float],
    sizes: list[int],
    gap: int = 64,
    ratio: float = 1.5,
    threshold: float = 0.3,
) -> list[float]:
    """Prefer the longest match, unless it is poor or the workers' loads are far apart."""
    loads = least_loaded(context)
    imbalanced = max(loads) - min(loads) > gap and max(loads) > ratio * min(loads)
    return loads if imbalanced or max(matches) <= threshold else [-match for match in matches]


def after_llm_d(context: RoutingContext) -> list[float]:
    """Prefer the shortest prefill backlog.

    If any worker has a good match and is not too busy, only such workers are considered.
    """
    candidates = context.candidates
    enough = LLM_D_MATCH * context.routing_request.prompt_tokens
    waits_s = [
        candidate.load.prefill_tokens * candidate.load.rates.token_s for candidate in candidates
    ]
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
    """Prefer the lowest sum of the blocks to prefill and the active requests' distinct blocks."""
    request = context.routing_request
    costs = []
    for candidate in context.candidates:
        active_blocks = set(request.hashes)
        for reservation in candidate.ledger.reservations:
            active_blocks.update(reservation.routing_request.hashes)
        costs.append(_prefill_tokens(context, candidate) / context.block_size + len(active_blocks))
    return costs


def after_lmetric(context: RoutingContext) -> list[float]:
    """Prefer the lowest product of the tokens to prefill and the number of requests."""
    return [
        _prefill_tokens(context, candidate) * (candidate.load.running + candidate.load.waiting + 1)
        for candidate in context.candidates
    ]


def _prefill_tokens(context: RoutingContext, candidate: Candidate) -> int:
    """Return the worker's prefill backlog if it took the request."""
    new_tokens = context.routing_request.prompt_tokens - candidate.reuse.own_tokens
    return candidate.load.prefill_tokens + new_tokens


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
    """Return the server's policy or the baseline of this name, for one router."""
    if name in _REMEMBERING:
        return PastPrompts(_REMEMBERING[name], rng)
    return (POLICIES | _STATELESS)[name]

"""Split prefill: which prompts go to a prefill worker first, and to which."""

from collections.abc import Sequence

from ...workers.common.protocol.events import PEER
from .estimates import backlog_s, compute_s
from .ledger import RoutingRequest
from .policies import Candidate

LONG_STEP_SHARE = 0.25  # a prompt with fewer uncached tokens than this much of a step is short


def choose_prefiller(
    routing_request: RoutingRequest, decoder: Candidate, prefillers: Sequence[Candidate]
) -> Candidate | None:
    """None if `decoder`, where the request would otherwise go, should compute the prompt itself.

    So it should if it has most of the prompt, or if a queue at the prefill workers would cost this
    request more than its prefill would cost the sequences that are decoding there.
    """
    load, cached_tokens = decoder.load, decoder.reuse.tokens
    new_tokens, link = routing_request.prompt_tokens - cached_tokens, load.tier_rates.get(PEER)
    if not (prefillers and link and routing_request.reuses):
        return None
    if new_tokens < max(cached_tokens, LONG_STEP_SHARE * load.step_tokens):
        return None
    prefill_s = compute_s(load.rates, cached_tokens, routing_request.prompt_tokens)
    if (fetch_s := link.seconds(new_tokens)) >= prefill_s:
        return None
    best = min(prefillers, key=lambda candidate: _ready_s(routing_request, candidate))
    stalled_s = (1 + load.decoding) * prefill_s  # one for those that would start meanwhile
    splits = (
        _ready_s(routing_request, best) + fetch_s < _ready_s(routing_request, decoder) + stalled_s
    )
    return best if splits else None


def _ready_s(routing_request: RoutingRequest, candidate: Candidate) -> float:
    load, reuse = candidate.load, candidate.reuse
    prefill_s = compute_s(load.rates, reuse.tokens, routing_request.prompt_tokens)
    return max(backlog_s(load), reuse.load_s) + prefill_s

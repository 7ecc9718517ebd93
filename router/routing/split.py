"""Decides which prompts go to a prefill worker first (disaggregated prefill), and to which one."""

from collections.abc import Sequence

from ...workers.common.costs import prefill_seconds, seconds_saved_by_loading
from .estimates import backlog_s
from .ledger import RoutingRequest
from .policies import Candidate

# A prompt with fewer uncached tokens than this fraction of a step is too short to split off.
LONG_STEP_FRACTION = 0.25


def choose_prefiller(
    request: RoutingRequest, decoder: Candidate, prefillers: Sequence[Candidate]
) -> Candidate | None:
    """Return the prefill worker that should compute the prompt, or None if `decoder` should.

    `decoder` is the worker to which the request would otherwise go. It keeps a prompt that is
    short or mostly cached there, or that it could compute faster than fetch. It also keeps one for
    which the prefill workers' queue would cost more than the stall of its own decoding sequences.
    """
    load = decoder.load
    link = load.peer_rate
    if not (prefillers and link and request.reuses):
        return None
    cached_tokens = decoder.reuse.tokens
    new_tokens = request.prompt_tokens - cached_tokens
    if new_tokens < max(cached_tokens, LONG_STEP_FRACTION * load.step_tokens):
        return None
    fetch_s = link.seconds(new_tokens)
    if seconds_saved_by_loading(load.rates, cached_tokens, request.prompt_tokens, fetch_s) <= 0:
        return None
    best = min(prefillers, key=lambda candidate: _ready_s(request, candidate))
    prefill_s = prefill_seconds(load.rates, cached_tokens, request.prompt_tokens)
    # The 1 stands for the sequences that would start to decode during the prefill.
    stalled_s = (1 + load.decoding) * prefill_s
    split_s = _ready_s(request, best) + fetch_s
    unsplit_s = _ready_s(request, decoder) + stalled_s
    return best if split_s < unsplit_s else None


def _ready_s(request: RoutingRequest, candidate: Candidate) -> float:
    """Return the time until a worker would have computed the whole prompt."""
    prefill_s = prefill_seconds(candidate.load.rates, candidate.reuse.tokens, request.prompt_tokens)
    return max(backlog_s(candidate.load), candidate.reuse.load_s) + prefill_s

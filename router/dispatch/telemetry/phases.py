"""Turns a generation's attempts at workers into the phases of its trace."""

from collections.abc import Iterator

from ...log_context import Phase
from ..routed_request import Attempt, RoutedRequest


def phases_of(state: RoutedRequest) -> Iterator[Phase]:
    """Yield a request's phases in order.

    A worker reports durations and not times, so the phases are laid out on the router's clock.
    """
    since = state.arrived_at
    moves = 0
    for attempt in state.past_attempts:
        attributes = {
            "prefixserve.generation": state.request_id,
            "prefixserve.worker": attempt.worker.id,
        }
        expected = {"prefixserve.expected_cached_tokens": attempt.reservation.cached_tokens}
        name = "failover" if attempt.moves > moves else "routing"
        yield Phase(name, since, attempt.sent_at, attributes | expected)
        yield from _at_worker(attempt, attributes)
        since = attempt.left_at
        moves = attempt.moves


def _at_worker(attempt: Attempt, attributes: dict[str, str]) -> Iterator[Phase]:
    """Yield the phases of one attempt. One that gave no output counts as queueing throughout."""
    if not (prefill := attempt.prefill):
        yield Phase("queue", attempt.sent_at, attempt.left_at, attributes)
        return
    queued = min(attempt.sent_at + prefill.queue_s, attempt.answered_at)
    loaded = min(queued + prefill.load_s, attempt.answered_at)
    cached = {"prefixserve.cached_tokens": prefill.cached_tokens}
    yield Phase("queue", attempt.sent_at, queued, attributes)
    if prefill.load_s:
        yield Phase("kv_load", queued, loaded, attributes)
    yield Phase("prefill", loaded, attempt.answered_at, attributes | cached)
    if not attempt.reservation.prefill_only:
        yield Phase("decode", attempt.answered_at, attempt.left_at, attributes)

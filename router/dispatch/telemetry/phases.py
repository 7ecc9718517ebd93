"""A generation's stays at workers, as the phases of its trace."""

from collections.abc import Iterator

from ...log_context import Phase
from ..routed_request import Attempt, RoutedRequest


def phases_of(state: RoutedRequest) -> Iterator[Phase]:
    """A worker gives durations, not times, so they are laid out on the router's clock."""
    since, moves = state.arrived_at, 0
    for stay in state.stays:
        where = {"prefixserve.generation": state.request_id, "prefixserve.worker": stay.worker.id}
        expected = {"prefixserve.expected_cached_tokens": stay.reservation.cached_tokens}
        name = "failover" if stay.moves > moves else "routing"
        yield Phase(name, since, stay.sent_at, where | expected)
        yield from _at_worker(stay, where)
        since, moves = stay.left_at, stay.moves


def _at_worker(stay: Attempt, where: dict[str, str]) -> Iterator[Phase]:
    if not (prefill := stay.prefill):
        yield Phase("queue", stay.sent_at, stay.left_at, where)
        return
    queued = min(stay.sent_at + prefill.queue_s, stay.answered_at)
    loaded = min(queued + prefill.load_s, stay.answered_at)
    cached = {"prefixserve.cached_tokens": prefill.cached_tokens}
    yield Phase("queue", stay.sent_at, queued, where)
    if prefill.load_s:
        yield Phase("kv_load", queued, loaded, where)
    yield Phase("prefill", loaded, stay.answered_at, where | cached)
    if not stay.reservation.prefill_only:
        yield Phase("decode", stay.answered_at, stay.left_at, where)

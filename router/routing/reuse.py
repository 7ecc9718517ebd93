"""How a worker would come by a prompt's prefix: from its tiers, from a peer, or by computing it."""

from typing import NamedTuple

from ...workers.common.protocol.events import DISK, HOST, PEER, Load
from .estimates import compute_s, first_step_s
from .index import Match


class Reuse(NamedTuple):
    tokens: int = 0  # that need no computing
    own_tokens: int = 0  # of those, from the worker's own tiers
    load_s: float = 0.0  # until they are on its device, if nothing else is loading
    peer_id: str | None = None  # that has the rest


class RemoteMatch(NamedTuple):
    """The longest prefix that a worker's peers could send it."""

    peer_id: str
    tokens: int
    read_s: float  # for each token, what the peer's own disk adds
    wait_s: float = 0.0  # for the step that it is in, since it sends only between steps


def best_remote_match(worker_id: str, match: Match, load: Load, block_size: int) -> RemoteMatch:
    disk = load.tier_rates.get(DISK)
    read_s = disk.token_s * match.disk / match.depth if disk and match.disk else 0.0
    return RemoteMatch(worker_id, match.stored_depth * block_size, read_s, first_step_s(load))


def plan_reuse(
    match: Match, load: Load, block_size: int, remote_match: RemoteMatch | None = None
) -> Reuse:
    """Take each further part only if that is quicker than computing it, as the worker will."""
    tokens, load_s, tier_rates = match.depth * block_size, 0.0, load.tier_rates
    if match.host or match.disk:
        nearest = tokens - (match.host + match.disk) * block_size
        parts = (HOST, match.host), (DISK, match.disk)
        load_s = sum([tier_rates[tier].seconds(n * block_size) for tier, n in parts if n])
        if load_s >= compute_s(load.rates, nearest, tokens):
            tokens, load_s = nearest, 0.0
    if (
        remote_match
        and remote_match.tokens > match.depth * block_size
        and (link := tier_rates.get(PEER))
    ):
        missing = remote_match.tokens - tokens
        fetch_s = remote_match.wait_s + link.seconds(missing) + remote_match.read_s * missing
        if fetch_s < compute_s(load.rates, tokens, remote_match.tokens):
            return Reuse(remote_match.tokens, tokens, load_s + fetch_s, remote_match.peer_id)
    return Reuse(tokens, tokens, load_s)

"""Predicts how a worker would get a prompt's prefix: from its tiers or a peer, or by computing."""

from typing import NamedTuple

from ...workers.common.costs import seconds_saved_by_loading
from ...workers.common.protocol.events import Load
from .estimates import first_step_s
from .index import Match


class Reuse(NamedTuple):
    """The prefix of a prompt that one worker would not have to compute."""

    tokens: int = 0  # the length of the prefix
    own_tokens: int = 0  # how many of those tokens the worker has itself, in any tier
    load_s: float = 0.0  # the time until all are on its device, if nothing else is loading
    peer_id: str | None = None  # the peer that has the other tokens


class RemoteMatch(NamedTuple):
    """The longest prefix that a worker's peers could send it."""

    peer_id: str
    tokens: int
    read_s: float  # the time per token that the peer needs to read the prefix from its tiers
    wait_s: float = 0.0  # the time until the peer's step ends, since it sends only between steps


def blocks_to_read(match: Match, load: Load) -> dict[str, int]:
    """Return, by tier, the matched blocks that a worker must read before it can send them.

    Blocks that lie in host memory already are sent as they are.
    """
    return {
        tier: blocks
        for tier, blocks in match.offloaded.items()
        if (rate := load.tier_rates.get(tier)) and not rate.reads_in_place
    }


def best_remote_match(worker_id: str, match: Match, load: Load, block_size: int) -> RemoteMatch:
    """Describe the prefix that a worker with this match and load could send to its peers."""
    read_s = 0.0
    for tier, blocks in blocks_to_read(match, load).items():
        read_s += load.tier_rates[tier].token_s * blocks / match.depth
    return RemoteMatch(worker_id, match.stored_depth * block_size, read_s, first_step_s(load))


def plan_reuse(
    match: Match, load: Load, block_size: int, remote_match: RemoteMatch | None = None
) -> Reuse:
    """Return the prefix that a worker would reuse.

    As in the worker, the blocks in its tiers, and then those at a peer, are taken only if loading
    them is quicker than computing them.
    """
    matched_tokens = own_tokens = match.depth * block_size
    load_s = 0.0
    if match.offloaded:
        device_tokens = matched_tokens
        for tier, blocks in match.offloaded.items():
            device_tokens -= blocks * block_size
            load_s += load.tier_rates[tier].seconds(blocks * block_size)
        if seconds_saved_by_loading(load.rates, device_tokens, matched_tokens, load_s) <= 0:
            own_tokens = device_tokens
            load_s = 0.0
    if remote_match and remote_match.tokens > matched_tokens and (link := load.peer_rate):
        missing = remote_match.tokens - own_tokens
        fetch_s = remote_match.wait_s + link.seconds(missing) + remote_match.read_s * missing
        if seconds_saved_by_loading(load.rates, own_tokens, remote_match.tokens, fetch_s) > 0:
            return Reuse(remote_match.tokens, own_tokens, load_s + fetch_s, remote_match.peer_id)
    return Reuse(own_tokens, own_tokens, load_s)

"""Whether a worker would fetch a prefix from a peer, or compute it."""

import pytest

from prefixserve.router.routing.index import Match
from prefixserve.router.routing.reuse import Reuse, best_remote_match, plan_reuse
from prefixserve.workers.common.protocol.events import Rates, TierRate
from support.routing import load

TIMED = {"rates": Rates(1, 0.01, 0, 0), "step_tokens": 100}


def fetch(blocks, peers_backlog):
    """Of 10 tokens each. The link takes 0.1 s, and 0.001 s for each token."""
    peer = load(prefill_tokens=peers_backlog, **TIMED)
    remote_match = best_remote_match("peer", Match(blocks, stored_depth=blocks), peer, 10)
    link = TierRate(0.1, 0.001, reads_from_peers=True)
    return plan_reuse(Match(), load(tier_rates={"fabric": link}, **TIMED), 10, remote_match)


@pytest.mark.parametrize(("backlog", "wait_s"), [(0, 0), (40, 0.4), (5000, 1)])
def test_a_fetch_waits_for_the_step_that_the_peer_is_in(backlog, wait_s):
    assert fetch(30, backlog) == (300, 0, pytest.approx(0.4 + wait_s), "peer")


def test_blocks_in_a_tier_of_any_name_are_loaded_only_if_that_beats_computing():
    """Computing the 10 blocks takes 1 s."""
    match = Match(10, {"archive": 10})
    quick = load(tier_rates={"archive": TierRate(0.1, 0.001)}, **TIMED)
    slow = load(tier_rates={"archive": TierRate(1, 0.001)}, **TIMED)
    assert plan_reuse(match, quick, 10) == (100, 100, pytest.approx(0.2), None)
    assert plan_reuse(match, slow, 10) == Reuse()


def test_a_peer_sends_blocks_from_any_tier_in_host_memory_without_reading_them():
    """Of the 10 blocks, 5 are in memory and 2 are in the archive."""
    rates = {"pinned": TierRate(0, 0.001, reads_in_place=True), "archive": TierRate(0, 0.01)}
    match = Match(10, {"pinned": 5, "archive": 2}, stored_depth=10)
    remote_match = best_remote_match("peer", match, load(tier_rates=rates, **TIMED), 10)
    assert remote_match.read_s == pytest.approx(0.002)


def test_a_short_prefix_is_computed_if_its_peer_is_busy():
    assert fetch(10, 0).peer_id == "peer"
    assert fetch(10, 5000) == Reuse()

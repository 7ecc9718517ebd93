from collections import Counter
from itertools import takewhile

from hypothesis import given
from hypothesis import strategies as st

from prefixserve.router.routing.index import Match, PrefixIndex
from support.routing import blocks

TIERS = ("device", "host", "disk", "archive")  # nearest first; the index knows none by name
texts = st.text("ab", max_size=4)
actions = st.sampled_from(["store", "evict", "send", "finish", "restart"])
histories = st.lists(
    st.tuples(actions, st.sampled_from("xyz"), st.sampled_from(TIERS), texts), max_size=40
)


def expected_match(hashes, tiers, prompts):
    active, stored = set().union(*prompts), set().union(*tiers.values())
    found = set(takewhile((active | stored).__contains__, hashes))
    far = found - active - tiers["device"]
    nearest = Counter(next(tier for tier in TIERS if block in tiers[tier]) for block in far)
    stored_depth = len(list(takewhile(stored.__contains__, hashes)))
    return Match(len(found), dict(nearest), len(found & active), stored_depth)


def add_worker(index, worker):
    index.add_worker(worker)
    for tier in TIERS:
        index.add_tier(worker, tier)


@given(histories)
def test_matches_and_memory_equal_those_of_plain_sets(history):
    index = PrefixIndex()
    stored = {worker: {tier: set() for tier in TIERS} for worker in "xyz"}
    in_flight = {worker: [] for worker in "xyz"}
    for worker in "xyz":
        add_worker(index, worker)
    for action, worker, tier, text in history:
        hashes = blocks(text)
        if action == "store":
            index.store(worker, hashes, tier)
            stored[worker][tier].update(hashes)
        elif action == "evict":
            index.evict(worker, hashes[-1:], tier)
            stored[worker][tier].difference_update(hashes[-1:])
        elif action == "send":
            index.add_in_flight(worker, hashes)
            in_flight[worker].append(hashes)
        elif action == "finish" and in_flight[worker]:
            index.remove_in_flight(worker, in_flight[worker].pop(0))
        elif action == "restart":
            index.remove_worker(worker)
            add_worker(index, worker)
            stored[worker], in_flight[worker] = {tier: set() for tier in TIERS}, []

        held = [set().union(*stored[worker].values(), *in_flight[worker]) for worker in "xyz"]
        assert len(index) == len(set().union(*held))
        assert index.match(hashes) == {
            worker: expected_match(hashes, stored[worker], in_flight[worker]) for worker in "xyz"
        }
        assert index.in_flight_blocks(worker) == len(set().union(*in_flight[worker]))
        for block in hashes:
            prompts = [prompt for each in in_flight.values() for prompt in each]
            assert index.in_flight_prompts(block) == sum(block in prompt for prompt in prompts)

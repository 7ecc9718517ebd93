from itertools import takewhile

from hypothesis import given
from hypothesis import strategies as st

from prefixserve.router.routing.index import Match, PrefixIndex
from support.routing import blocks

TIERS = ("device", "host", "disk")
texts = st.text("ab", max_size=4)
actions = st.sampled_from(["store", "evict", "promise", "withdraw", "restart"])
histories = st.lists(
    st.tuples(actions, st.sampled_from("xyz"), st.sampled_from(TIERS), texts), max_size=40
)


def expected_match(hashes, tiers, prompts):
    active, stored = set().union(*prompts), set().union(*tiers.values())
    found = set(takewhile((active | stored).__contains__, hashes))
    far = found - active - tiers["device"]
    host = far & tiers["host"]
    stored_depth = len(list(takewhile(stored.__contains__, hashes)))
    return Match(len(found), len(host), len(far - host), len(found & active), stored_depth)


@given(histories)
def test_matches_and_memory_equal_those_of_plain_sets(history):
    index = PrefixIndex()
    stored = {worker: {tier: set() for tier in TIERS} for worker in "xyz"}
    promised = {worker: [] for worker in "xyz"}
    for worker in "xyz":
        index.add_worker(worker)
    for action, worker, tier, text in history:
        hashes = blocks(text)
        if action == "store":
            index.store(worker, hashes, tier)
            stored[worker][tier].update(hashes)
        elif action == "evict":
            index.evict(worker, hashes[-1:], tier)
            stored[worker][tier].difference_update(hashes[-1:])
        elif action == "promise":
            index.promise(worker, hashes)
            promised[worker].append(hashes)
        elif action == "withdraw" and promised[worker]:
            index.withdraw(worker, promised[worker].pop(0))
        elif action == "restart":
            index.remove_worker(worker)
            index.add_worker(worker)
            stored[worker], promised[worker] = {tier: set() for tier in TIERS}, []

        held = [set().union(*stored[worker].values(), *promised[worker]) for worker in "xyz"]
        assert len(index) == len(set().union(*held))
        assert index.match(hashes) == {
            worker: expected_match(hashes, stored[worker], promised[worker]) for worker in "xyz"
        }
        assert index.promised_blocks(worker) == len(set().union(*promised[worker]))
        for block in hashes:
            prompts = [prompt for each in promised.values() for prompt in each]
            assert index.promises(block) == sum(block in prompt for prompt in prompts)

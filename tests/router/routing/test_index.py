from hypothesis import given
from hypothesis import strategies as st

from prefixserve.router.routing.index import PrefixIndex
from support.routing import blocks

texts = st.text("ab", max_size=4)
actions = st.sampled_from(["store", "evict", "promise", "withdraw", "restart"])


@given(st.lists(st.tuples(actions, st.sampled_from("xyz"), texts), max_size=40))
def test_matches_and_memory_equal_those_of_plain_sets(history):
    index = PrefixIndex()
    stored = {worker: set() for worker in "xyz"}
    promised = {worker: [] for worker in "xyz"}
    for worker in "xyz":
        index.add_worker(worker)
    for action, worker, text in history:
        hashes = blocks(text)
        if action == "store":
            index.store(worker, hashes)
            stored[worker].update(hashes)
        elif action == "evict":
            index.evict(worker, hashes[-1:])
            stored[worker].difference_update(hashes[-1:])
        elif action == "promise":
            index.promise(worker, hashes)
            promised[worker].append(hashes)
        elif action == "withdraw" and promised[worker]:
            index.withdraw(worker, promised[worker].pop(0))
        elif action == "restart":
            index.remove_worker(worker)
            index.add_worker(worker)
            stored[worker], promised[worker] = set(), []

        held = {worker: stored[worker].union(*promised[worker]) for worker in "xyz"}
        assert len(index) == len(set().union(*held.values()))
        assert index.match(hashes) == {
            worker: max(n for n in range(len(hashes) + 1) if held[worker].issuperset(hashes[:n]))
            for worker in "xyz"
        }
        for block in hashes:
            prompts = [prompt for each in promised.values() for prompt in each]
            assert index.promises(block) == sum(block in prompt for prompt in prompts)

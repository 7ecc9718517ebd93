from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefixserve.workers.common.protocol.errors import Overloaded
from prefixserve.workers.common.protocol.requests import Tenant
from prefixserve.workers.embedding.batcher import Batcher

UNBOUNDED = 10**9
LIGHT, HEAVY = Tenant("light"), Tenant("heavy", 3)


def lengths_of(batch):
    return [job.lengths[item] for job, item in batch]


def passes_until_done(batcher, job, before_each=lambda: None):
    for passes in range(1, 1000):
        before_each()
        batcher.next_batch()
        if not job.tokens_left:
            return passes
    raise AssertionError("the job starves")


@given(
    st.integers(1, 16),
    st.integers(1, 4),
    st.lists(st.none() | st.lists(st.integers(1, 24), min_size=1, max_size=8), max_size=12),
)
def test_every_input_runs_once_in_its_order_and_no_batch_overflows(max_length, streams, arrivals):
    batcher = Batcher(max_length, streams, UNBOUNDED)
    batches, jobs = [], []
    for lengths in arrivals:
        if lengths:
            jobs.append(batcher.add(lengths))
        else:
            batches.append(batcher.next_batch())
    batches += iter(batcher.next_batch, [])
    for job in jobs:
        items = [pick.item for batch in batches for pick in batch if pick.queued is job]
        assert items == list(range(len(job.lengths)))
    for batch in batches:
        assert sum(lengths_of(batch)) <= max_length * streams or len(batch) == 1
    assert batcher.waiting_tokens == 0


def test_concurrent_requests_share_a_pass_first_fit():
    batcher = Batcher(10, 2, UNBOUNDED)
    for length in (6, 7, 5, 4, 3):
        batcher.add([length])
    assert [lengths_of(batch) for batch in iter(batcher.next_batch, [])] == [[6, 7, 4, 3], [5]]


def test_an_input_longer_than_a_stream_takes_the_streams_it_covers():
    batcher = Batcher(10, 3, UNBOUNDED)
    batcher.add([15, 6, 6, 99])
    assert [lengths_of(batch) for batch in iter(batcher.next_batch, [])] == [[15, 6], [6], [99]]


@pytest.mark.parametrize("streams", [1, 2, 8])
def test_a_huge_request_does_not_starve_a_small_one(streams):
    batcher = Batcher(512, streams, UNBOUNDED)
    batcher.add([250] * 2000)
    batcher.next_batch()
    assert passes_until_done(batcher, batcher.add([10] * 40)) <= 3


@pytest.mark.parametrize("length", [10, 35])
def test_a_flood_of_small_requests_does_not_starve_long_inputs(length):
    batcher = Batcher(10, 2, UNBOUNDED)

    def flood():
        for _ in range(7):
            batcher.add([3])

    flood()
    assert passes_until_done(batcher, batcher.add([length] * 2), flood) <= 8


def test_a_removed_job_runs_no_further():
    batcher = Batcher(4, 1, UNBOUNDED)
    dropped, kept = batcher.add([4, 4, 4]), batcher.add([4])
    batcher.next_batch()
    batcher.remove(dropped)
    assert list(iter(batcher.next_batch, [])) == [[(kept, 0)]]


def test_overload_refuses_what_would_wait_long_and_still_admits_small_requests():
    batcher = Batcher(10, 1, max_waiting_tokens=100)
    batcher.add([10] * 50)
    with pytest.raises(Overloaded, match=r"wait for 200 tokens .* limit is 100"):
        batcher.add([10] * 20)
    batcher.add([10])
    assert batcher.waiting_tokens == 510


@pytest.mark.parametrize("streams", [1, 2, 8])
def test_tenants_are_served_by_weight_however_they_cut_their_work(streams):
    batcher, served = Batcher(16, streams, UNBOUNDED), Counter()
    for _ in range(1000):
        batcher.add([5], LIGHT)
    batcher.add([7] * 2000, HEAVY)
    while served.total() < 4000:
        for job, item in batcher.next_batch():
            served[job.tenant] += job.lengths[item]
    assert served["heavy"] / served["light"] == pytest.approx(3, rel=0.05)


@pytest.mark.parametrize("length", [3, 35])
def test_a_quiet_tenant_passes_a_flood_and_is_not_refused_for_it(length):
    batcher = Batcher(10, 2, max_waiting_tokens=600)
    with pytest.raises(Overloaded):
        while True:
            batcher.add([3], HEAVY)
    batcher.next_batch()
    assert passes_until_done(batcher, batcher.add([length], LIGHT)) <= 2


def test_a_long_input_is_not_starved_by_its_own_tenants_short_ones():
    batcher = Batcher(10, 2, UNBOUNDED)
    batcher.add([6] * 1000, LIGHT)
    long = batcher.add([20], HEAVY)
    batcher.add([4] * 1000, HEAVY)
    assert passes_until_done(batcher, long) <= 2

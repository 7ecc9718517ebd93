"""The real scheduler, pool and request states under random traffic, against plain loops."""

import random
from collections import Counter
from dataclasses import replace
from functools import reduce

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefixserve.workers.common.protocol.peers import Fetch, Peer
from prefixserve.workers.common.protocol.requests import Adapter, Beams, Progress, Tenant
from prefixserve.workers.common.protocol.worker_info import Capacity
from prefixserve.workers.engine.drafting.lookup import LookupDrafter, OutputHistory
from prefixserve.workers.engine.drafting.model import ModelDrafter
from prefixserve.workers.engine.drafting.speculator import Speculator
from prefixserve.workers.engine.scheduler.admission import shortest_first
from support.engines import make_request, merge, run
from support.fake_accounts import assert_nothing_is_held, assert_references_are_exact
from support.fake_runner import (
    SIZE,
    FakeRunner,
    FixedCosts,
    absorb,
    fake_engine,
)
from support.fake_tiers import FakeStore, add_fake_tiers, assert_tiers_hold_nothing, held_by_tiers
from support.oracle import Model, expected_logprobs, expected_tokens

ADAPTERS = [*[None] * 6, Adapter("a", b"a", ""), Adapter("b", b"b", "")]


class Fickle(Speculator):
    worth_waiting = False  # whenever the fuzz says, and not by the clock


def random_request(rng, stem, model, width):
    prompt = stem[: rng.randint(1, len(stem))] + rng.choices(range(SIZE), k=rng.choice([0, 0, 5]))
    fields = {
        "token_ids": frozenset(rng.choice([[], [], [], [0]])),
        "strings": rng.choice([(), (), (), ("bc", "dde")]),
        "salt": rng.choice(["", "", "", "tenant"]),
        "adapter": rng.choice(ADAPTERS),
        "seed": rng.randrange(2),
        "logprobs": rng.choice([None, 2]),
        "stable_tokens": rng.choice([(), (rng.randrange(len(prompt) + 1),)]),
    }
    if width > 1 and rng.random() < 0.4:
        return make_request(
            prompt, rng.randint(1, 20), beams=Beams(rng.randint(1, width)), **fields
        )
    fields["prompt_logprobs"] = fields["logprobs"] is not None and rng.random() < 0.5
    fields |= {
        "max_tokens": rng.choice([0, 1, 7, 20, 20, 20]),
        "temperature": rng.choice([0.0, 1.0]),
    }
    request = make_request(prompt, n=rng.choice([1, width, width]), **fields)
    outputs = [expected_tokens(request, sample, model) for sample in range(request.n)]
    if rng.random() < 0.5:  # mostly right, so that runs of drafts are accepted
        fields["prediction"] = tuple(t if rng.random() < 0.9 else 1 for t in outputs[0])
    if rng.random() < 0.2 and all(outputs):
        fields["resume"] = tuple(Progress(tuple(o[: rng.randrange(len(o))])) for o in outputs)
    return make_request(prompt, n=request.n, **fields)


def check(request, output, model):
    assert output.finished and output.error is None
    assert output.prefill.cached_tokens <= len(request.prompt)
    assert [delta.index for delta in output.deltas] == list(range(request.n))
    if request.beams:
        roomy = Capacity(99, 9, 99, 999, 4, model.windows, states=99 * model.recurrent)
        [alone] = run(fake_engine(roomy, max_adapters=1), request)
        assert output.deltas == alone.deltas
        return
    for delta, done in zip(output.deltas, request.resume or [Progress()] * request.n, strict=True):
        assert [*done.token_ids, *delta.token_ids] == expected_tokens(request, delta.index, model)
        assert delta.finish_reason is not None
    if request.prompt_logprobs:
        assert output.prefill.logprobs == expected_logprobs(request.prompt, 1, 2, model)


def assert_states_are_exact(engine):
    """Between steps a sequence holds one slot at most, and snapshots hold none."""
    states = engine.scheduler.cache.states
    sequences = [each for group in engine.scheduler.running for each in group.sequences]
    for each in (each for each in sequences if each.hashes):
        if (slot := states.snapshot(each.hashes[-1])) is not None:
            tokens = each.tokens[: len(each.hashes) * engine.worker_info.capacity.block_size]
            assert engine.runner.slots[slot][:2] == (reduce(absorb, tokens, 0), len(tokens))
    tables = [each.table for each in sequences]
    slots = Counter(table._slot for table in tables) + held_by_tiers(engine.tiers, 1)
    assert states.references == [slots[slot] for slot in range(states.size)]
    rows = states.free_rows + [row for table in tables for row in table._logged]
    assert sorted(rows) == list(range(engine.worker_info.capacity.log_rows))


def with_states(rng, capacity, least):
    states, rows = least + rng.choice([0, 2, 9, 50, 50]), rng.choice([0, 3, 40, 40])
    return replace(capacity, states=states, log_rows=rows)


def with_tiers(rng, engine, requests):
    """Each request comes twice. Some name a peer, and some only fill the cache for one."""
    store = rng.choice([None, FakeStore(rng, 5), FakeStore(rng, 99)])
    add_fake_tiers(engine, rng, rng.choice([0, 4, 99, 99]), store)
    again = []
    for request in requests:
        fetch = rng.choice([None, Fetch(Peer("peer", "", 0), rng.randint(1, 24))])
        request = replace(request, id=f"{request.id}/again", fetch=fetch)
        again.append(request.for_prefill() if rng.random() < 0.1 else request)
    return again + requests


def fuzz(seed, recurrent, tiered=False, stages=1):
    rng = random.Random(seed)
    windows = rng.choice([*[(None,)] * 3, (None, 5), (None, 3, 3), (6,)])
    model = Model(windows, recurrent)
    size, step_tokens = rng.choice([1, 2, 4]), rng.choice([2, 5, 16, 64, 64])
    stem = rng.choices(range(SIZE), k=rng.choice([6, 24]))
    width = rng.choice([1, 2, 3])
    requests = [random_request(rng, stem, model, width) for _ in range(rng.randint(2, 12))]
    tenants = [Tenant("a"), Tenant("a"), Tenant("b", 3), Tenant("c")][: rng.randint(2, 4)]
    requests = [
        replace(each, tenant=rng.choice(tenants), priority=rng.choice([0, 0, 1]))
        for each in requests
    ]
    roomy = Capacity(99, rng.choice([3, 24, 24]), step_tokens, 0, size, windows)
    least = max(
        roomy.blocks_needed(len(r.prompt), r.stops.max_tokens, r.num_sequences) for r in requests
    )
    blocks = least + rng.choice([0, 0, 2, 5, 30])
    capacity = Capacity(99, roomy.sequences, step_tokens, blocks, size, windows)
    if recurrent:
        capacity = with_states(rng, capacity, least=width + width // 2)
    drafters = [LookupDrafter(OutputHistory(1 << 20))]
    if rng.random() < 0.3:
        small = Capacity(rng.choice([20, 99]), 9, 16, rng.choice([6, 99]), size, windows)
        if recurrent ^ (rng.random() < 0.2):
            small = with_states(rng, small, least=1)
        drafters.append(ModelDrafter(FakeRunner(small), small, FixedCosts(0.01)))
    admission = rng.choice(
        [lambda each, _: each, shortest_first, lambda each, _: rng.sample(each, len(each))]
    )
    costs = FixedCosts(*rng.choice([(1.0, 0.0), (0.01, 1.0)]))
    engine = fake_engine(
        capacity, drafters, costs, stages=stages, max_adapters=1, admission=admission
    )
    engine.runner.asynchronous = rng.random() < 0.7
    engine.speculator = Fickle(drafters, engine.costs, 5)
    if tiered:
        requests = with_tiers(rng, engine, requests)
    arriving, outputs, cancelled, held = requests[:], {}, set(), set()

    def arrive_and_cancel():
        while arriving and rng.random() < (0.1 if tiered else 0.7):
            engine.add(engine.prepare(arriving.pop()))
        if tiered and rng.random() < 0.002:
            engine.tiers.reset(rng.choice([None, "a"]))
        if rng.random() < 0.02 and (victim := rng.choice(requests)) not in arriving:
            engine.cancel(victim.id)
            cancelled.add(victim.id)

    for _ in range(5000):
        arrive_and_cancel()
        if rng.random() < 0.2:
            engine.speculator.worth_waiting = rng.random() < 0.3
        engine.schedule()
        if engine.asynchronous:
            engine.submit()
            arrive_and_cancel()
        else:
            arrive_and_cancel()
            engine.submit()
        stepped = engine.commit()
        assert not cancelled & {output.request_id for output in stepped}
        merge(outputs, stepped)
        assert_references_are_exact(engine)
        assert len({each.adapter for each in engine.scheduler.running} - {None}) <= 1
        events = engine.scheduler.pool.drain_events()
        held = (held - set(events.removed)) | set(events.stored)
        snapshots = engine.scheduler.cache.states.published[0] if recurrent else ()
        assert held == {*engine.scheduler.pool.published[0], *snapshots}
        if recurrent and not engine._in_flight:
            assert_states_are_exact(engine)
        if engine.idle and not arriving and not engine.tiers.busy:
            break

    assert engine.idle and engine.scheduler.idle
    assert_nothing_is_held(engine.scheduler.cache, capacity)
    if tiered:
        assert_tiers_hold_nothing(engine.tiers)
    for drafter in drafters[1:]:
        assert_nothing_is_held(drafter.cache, small)
    for request in requests:
        if request.id not in cancelled:
            check(request, outputs[request.id], model)
    return engine.stats


@pytest.mark.parametrize("recurrent", [False, True])
@settings(max_examples=150)
@given(st.integers(0, 2**32))
def test_any_traffic_gets_the_answers_of_a_plain_loop_and_leaks_no_block(recurrent, seed):
    fuzz(seed, recurrent)


@pytest.mark.parametrize("recurrent", [False, True])
def test_the_fuzz_reaches_preemption_eviction_and_drafts(recurrent):
    stats = [fuzz(seed, recurrent) for seed in range(60)]
    for name in ("preemptions", "evictions", "accepted_drafts"):
        assert sum(getattr(each, name) for each in stats) > 10


@pytest.mark.parametrize("recurrent", [False, True])
def test_several_steps_in_flight_change_no_answer_and_leak_no_block(recurrent):
    stats = [fuzz(seed, recurrent, seed % 4 == 0, stages=2 + seed % 3) for seed in range(320, 360)]
    for name in ("preemptions", "evictions", "accepted_drafts"):
        assert sum(getattr(each, name) for each in stats) > 10


@pytest.mark.parametrize("recurrent", [False, True])
def test_late_copies_and_failing_tiers_change_no_answer_and_leak_no_block(recurrent):
    stats = [fuzz(seed, recurrent, tiered=True).tiers for seed in range(20)]
    for tier in ("host", "disk", "peer"):
        assert sum(each[tier].loads for each in stats if tier in each) > 1
    assert sum(each["disk"].failures for each in stats if "disk" in each) > 0

"""Who goes first in a worker. Time is counted in steps and tokens."""

from collections import Counter
from itertools import count

import pytest

from prefixserve.workers.common.protocol.events import Backlog, Rates
from prefixserve.workers.common.protocol.requests import Beams, Tenant
from prefixserve.workers.common.protocol.worker_info import Capacity
from prefixserve.workers.engine.scheduler.chunk_sizing import ChunkSizer
from support.engines import make_request, merge, run
from support.fake_runner import FixedCosts, fake_engine

ANN, BOB, HEAVY = Tenant("ann"), Tenant("bob"), Tenant("heavy", 3)
_salts = count()


def engine_with(sequences=64, step_tokens=32, blocks=999):
    capacity = Capacity(999, sequences, step_tokens, blocks, 4)
    return fake_engine(capacity, costs=FixedCosts(0.5, 1.0))


def add(engine, tokens, max_tokens=1, tenant=ANN, **fields):
    fields.setdefault("salt", str(next(_salts)))
    request = make_request([1] * tokens, max_tokens, tenant=tenant, **fields)
    engine.add(engine.prepare(request))
    return request


def answered(engine):
    return {output.request_id for output in engine.step()}


def steps_until(engine, request, meanwhile=lambda: None):
    for steps in range(1, 300):
        meanwhile()
        if request.id in answered(engine):
            return steps
    raise AssertionError("it starved")


def last_fed(engine):
    return [len(chunk.tokens) for chunk in engine.runner.steps[-1].chunks]


@pytest.mark.parametrize("tenant", [ANN, BOB])
def test_a_short_prompt_passes_a_long_one_in_a_step_of_its_own(tenant):
    engine = engine_with()
    long = add(engine, 320)
    engine.step()
    short = add(engine, 3, tenant=tenant)
    assert answered(engine) == {short.id} and last_fed(engine) == [3]
    assert steps_until(engine, long) == 9


@pytest.mark.parametrize("large", [{"tokens": 160}, {"tokens": 40, "n": 16}], ids=["long", "wide"])
def test_endless_short_prompts_starve_no_large_request(large):
    engine = engine_with(sequences=16)

    def flood():
        while len(engine.scheduler.waiting) < 20:
            add(engine, 3, 2)

    assert steps_until(engine, add(engine, **large), flood) <= 15


def test_a_prompt_lends_its_turn_to_the_one_that_computes_its_prefix():
    engine = engine_with()
    add(engine, 200, priority=9, salt="shared")
    engine.step()
    for _ in range(30):
        add(engine, 200, priority=5)
    assert steps_until(engine, add(engine, 201, salt="shared")) <= 7


def test_prompts_that_have_begun_keep_their_blocks():
    engine = engine_with(blocks=60)
    add(engine, 200)
    engine.step()
    add(engine, 100, tenant=ANN)
    run(engine)
    assert engine.stats.preemptions == 0


def test_priority_orders_a_tenants_own_requests_and_gains_nothing_over_others():
    engine = engine_with(sequences=1)
    ann = [add(engine, 32, priority=each).id for each in (-1, -3, -2)]
    bob = [add(engine, 32, tenant=BOB, priority=9).id for _ in range(2)]
    assert [answered(engine).pop() for _ in range(5)] == [ann[1], bob[0], ann[2], bob[1], ann[0]]


@pytest.mark.parametrize(
    ("capacity", "sizes"),
    [
        ({"step_tokens": 128}, [(160, 1), (40, 1)]),
        ({"sequences": 8}, [(2, 6), (2, 14)]),
        ({"blocks": 60}, [(12, 12), (12, 12)]),
    ],
    ids=["tokens", "slots", "blocks"],
)
def test_busy_tenants_are_served_by_their_weights(capacity, sizes):
    engine, owners, service = engine_with(**capacity), {}, Counter()
    for _ in range(200):
        waiting = Counter(each.request.tenant for each in engine.scheduler.waiting)
        for tenant, size in zip((ANN, HEAVY), sizes, strict=True):
            for _ in range(8 - waiting[tenant]):
                request = add(engine, *size, tenant)
                owners[request.id] = request
        for output in engine.step():
            request = owners[output.request_id]
            service[request.tenant] += 2 + (len(request.prompt) if output.prefill else 0)
    assert service[HEAVY] / service[ANN] == pytest.approx(3, rel=0.1)


def test_neither_an_idle_spell_nor_time_alone_counts_later():
    engine = engine_with(sequences=1)
    run(engine, make_request([1], 1, tenant=BOB))
    for _ in range(40):
        add(engine, 32)
    for _ in range(30):
        engine.step()
    bob = {add(engine, 32, tenant=BOB).id for _ in range(10)}
    assert sum(answered(engine) <= bob for _ in range(10)) in (5, 6)


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize(
    ("capacity", "fields"),
    [({"sequences": 8}, {}), ({"sequences": 8}, {"beams": Beams(2)}), ({"blocks": 40}, {})],
    ids=["slots", "beams", "blocks"],
)
def test_a_quiet_tenant_takes_a_place_from_one_that_holds_them_all(capacity, fields, overlaps):
    engine, outputs = engine_with(**capacity), {}
    engine.runner.asynchronous = overlaps
    loud = [add(engine, 14, 30, **fields) for _ in range(12)]
    for _ in range(8):
        merge(outputs, engine.step())
    quiet, preemptions = add(engine, 16, tenant=BOB), engine.stats.preemptions
    for _ in range(1 + overlaps):
        merge(outputs, engine.step())
    assert quiet.id in outputs and engine.stats.preemptions > preemptions
    while not engine.idle:
        merge(outputs, engine.step())
    [alone] = run(engine_with(), loud[0])
    assert all(outputs[each.id].deltas == alone.deltas for each in loud)


def test_under_pressure_the_tenant_that_holds_the_most_gives_way():
    engine = engine_with(blocks=16)
    *_, urgent = (add(engine, 7, 30, priority=each) for each in (0, 5, 0))
    engine.step()
    quiet = add(engine, 7, 30, BOB)
    while not engine.stats.preemptions:
        engine.step()
    assert [each.request for each in engine.scheduler.running[1:]] == [urgent, quiet]


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_heavy_tenants_rows_sit_out_a_quiet_ones_prompt_and_no_answer_changes(overlaps):
    engine, outputs = engine_with(step_tokens=64), {}
    engine.runner.asynchronous = overlaps
    loud = [add(engine, 2, 8, temperature=1.0, seed=seed) for seed in range(20)]
    for _ in range(3):
        merge(outputs, engine.step())
    add(engine, 5, tenant=BOB)
    while not engine.idle:
        merge(outputs, engine.step())
    assert [5] in [[len(chunk.tokens) for chunk in step.chunks] for step in engine.runner.steps]
    assert [outputs[each.id].deltas for each in loud] == [
        each.deltas for each in run(engine_with(), *loud)
    ]


def test_the_load_tells_of_each_tenants_queue():
    engine = engine_with()
    for tokens, tenant in (50, HEAVY), (70, HEAVY), (90, BOB):
        add(engine, tokens, tenant=tenant)
    engine.step()
    assert engine.load().backlogs == {"heavy": Backlog(3, 2, 120), "bob": Backlog(1, 1, 58)}


def test_steps_last_alike_however_deep_a_prompt_is():
    rates, chunk_sizer, start, durations = Rates(0.02, 1e-3, 3e-7, 0), ChunkSizer(512), 0, []
    while start < 16_000:
        chunk_sizer.begin(rates, 0)
        tokens = chunk_sizer.chunk(start, 512)
        pairs = sum(range(start, start + tokens))
        durations.append(rates.step_s + tokens * rates.token_s + pairs * rates.pair_s)
        start += tokens
    assert durations[0] <= min(durations) and max(durations) <= 1.25 * durations[0]


def test_short_steps_waste_a_bounded_part_of_the_time():
    chunk_sizer, total_s, short_steps = ChunkSizer(512), 0.0, 0
    for _ in range(5000):
        chunk_sizer.begin(Rates(0.02, 1e-3, 0, 0), 0)
        chunk_sizer.spend(0, 10)
        is_short = chunk_sizer.leaves_out(500)
        chunk_sizer.spend(0, 0 if is_short else 500)
        chunk_sizer.end()
        total_s, short_steps = total_s + (0.03 if is_short else 0.53), short_steps + is_short
    assert 0.03 < short_steps * 0.02 / total_s < 0.05

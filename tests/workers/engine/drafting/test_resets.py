"""After a cache reset, no drafter has anything of the tenant's earlier text."""

import pytest

from prefixserve.workers.common.protocol.requests import Tenant
from prefixserve.workers.common.protocol.worker_info import Capacity
from prefixserve.workers.engine.drafting.lookup import LookupDrafter, OutputHistory
from prefixserve.workers.engine.drafting.model import ModelDrafter
from support.engines import make_request, run
from support.fake_runner import FakeRunner, FixedCosts, fake_engine
from support.tiered import reset_cache

CAPACITY = Capacity(400, 64, 512, 4000, 4)


def asked_by(tenant, salt=None):
    salt = tenant if salt is None else salt
    return make_request([1, 2, 3], 60, 1.0, tenant=Tenant(tenant), salt=salt)


def is_drafted(engine, request):
    """An answer that is copied from the history takes few steps."""
    before = engine.stats.steps
    run(engine, request)
    return engine.stats.steps - before < 20


@pytest.fixture
def engine():
    return fake_engine(CAPACITY, [LookupDrafter(OutputHistory(1 << 20))])


@pytest.mark.parametrize(("tenant", "kept"), [("ann", [False, True]), (None, [False, False])])
def test_a_reset_empties_the_history_of_its_tenants_only(engine, tenant, kept):
    run(engine, asked_by("ann"), asked_by("bob"))
    reset_cache(engine, tenant)
    assert [is_drafted(engine, asked_by(name)) for name in ("ann", "bob")] == kept
    assert is_drafted(engine, asked_by("ann"))


def test_a_history_that_tenants_share_goes_with_either(engine):
    for name in ("ann", "bob"):
        run(engine, asked_by(name, salt=""))
    reset_cache(engine, "ann")
    assert not is_drafted(engine, asked_by("bob", salt=""))


def test_an_answer_that_ran_through_a_reset_is_not_remembered(engine):
    engine.add(engine.prepare(asked_by("ann")))
    for _ in range(10):
        engine.step()
    reset_cache(engine, "ann")
    run(engine)
    assert not is_drafted(engine, asked_by("ann"))


def test_a_reset_empties_the_tenants_part_of_the_draft_models_cache():
    drafter = ModelDrafter(FakeRunner(CAPACITY), CAPACITY, FixedCosts(0.05))
    engine, [published] = fake_engine(CAPACITY, [drafter]), drafter.cache.block_map
    run(engine, asked_by("bob"))
    bobs = set(published)
    run(engine, asked_by("ann"))
    assert set() < bobs < set(published)
    reset_cache(engine, "ann")
    assert set(published) == bobs

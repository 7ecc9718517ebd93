from dataclasses import fields, replace

import pytest

from prefixserve.workers.common.protocol.hashing import WorkerIdentity
from support import fake_fleet
from support.fake_fleet import WORKER_INFO, FakeFleet

pytestmark = pytest.mark.anyio

IDENTITY = WorkerIdentity(WORKER_INFO.identity, "cpu", "avx2", "1", "float32", "float16", "2x16")
CHANGES = [(field.name, {field.name: "other"}) for field in fields(WorkerIdentity)[1:]]
CHANGES += [("model", {"cache": replace(WORKER_INFO.identity, model="other")})]


@pytest.mark.parametrize(("field", "change"), CHANGES, ids=[field for field, _ in CHANGES])
async def test_a_worker_that_is_unlike_the_rest_is_shown_and_warned_of(
    monkeypatch, caplog, field, change
):
    def next_workers_have(identity):
        monkeypatch.setattr(
            fake_fleet, "WORKER_INFO", replace(WORKER_INFO, worker_identity=identity)
        )

    next_workers_have(IDENTITY)
    async with FakeFleet(workers=2) as fleet:
        assert not caplog.records
        next_workers_have(replace(IDENTITY, **change))
        name = await fleet.add_worker()
        assert fleet.router.fleet.workers[name].describe()["identity"][field] == "other"
        (warning,) = caplog.messages
        assert f"Worker {name} differs" in warning and f": {field} is other, not " in warning

"""Who gets the 429 when the queues are full."""

import pytest

from prefixserve.workers.common.protocol.errors import Overloaded
from prefixserve.workers.common.protocol.requests import Tenant
from support.fake_fleet import FakeFleet, request, until

pytestmark = pytest.mark.anyio


async def fill(router, tenant):
    """The streams that it gets before its first 429."""
    streams = []
    with pytest.raises(Overloaded):
        for at in range(99):
            streams.append(await router.generate(request(f"{tenant.id}{at}", tenant=tenant), None))
    return streams


@pytest.mark.parametrize("routers", [1, 2])
async def test_the_tenant_over_its_share_is_refused(routers):
    async with FakeFleet(workers=2, max_running_sequences=2, max_waiting_requests=2) as fleet:
        other = await fleet.add_router() if routers > 1 else fleet.router
        loud = await fill(fleet.router, Tenant("loud"))
        heavy = await fill(other, Tenant("heavy", 3))
        assert (len(loud), len(heavy)) == (8, 6)
        for stream in loud[:2]:
            stream.close()
        await until(lambda: sum(host.requests for host in fleet.servers.values()) == 12)
        assert not await fill(fleet.router, Tenant("loud"))
        assert (await fleet.finish(loud[-1])).finished

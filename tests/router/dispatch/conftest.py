import pytest

from prefixserve.router.dispatch import connection, fleet
from prefixserve.workers.common.transport import link
from prefixserve.workers.serving.links import link_server


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def quick_clocks(monkeypatch):
    monkeypatch.setattr(link, "HEARTBEAT_S", 0.01)
    monkeypatch.setattr(connection, "SILENT_BEATS", 30)
    monkeypatch.setattr(link_server, "DRAIN_POLL_S", 0.005)
    monkeypatch.setattr(fleet, "SEARCH_S", 0.01)
    monkeypatch.setattr(fleet, "RECHECK_S", 0.01)

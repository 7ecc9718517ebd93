import pytest

from support.api_server import ApiServer, generating_model
from support.local import local_server
from support.scripted import Scripted


@pytest.fixture(scope="session")
def _scripted(tiny_model):
    generator = Scripted()
    with ApiServer(generating_model(tiny_model, generator)) as server:
        yield server, generator


@pytest.fixture
def script(_scripted):
    """The generator behind `api`, with nothing left of the test before."""
    server, generator = _scripted
    generator.reset()
    server.operations.refusals.clear()
    return generator


@pytest.fixture
def api(_scripted, script):
    return _scripted[0]


@pytest.fixture(scope="session")
def live(tiny_model):
    """A server over a real engine with the tiny model."""
    with local_server(tiny_model, kv_cache_gb=0.05) as server:
        yield server

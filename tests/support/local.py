"""The HTTP API over a real engine in this process."""

from contextlib import contextmanager

from prefixserve.workers.serving.in_process import InProcessGenerator
from support.api_server import ApiServer, generating_model
from support.engines import make_engine


@contextmanager
def local_server(model, name="tiny", requests=None, **engine_settings):
    """An `ApiServer` for one engine, which it offers as `engine`."""
    engine = make_engine(model, **engine_settings)
    with InProcessGenerator(engine) as generator:
        images, speculation = engine_settings.get("images"), engine_settings.get("speculation")
        served = generating_model(model, generator, name, images, speculation, **requests or {})
        with ApiServer(served) as server:
            server.engine = engine
            yield server

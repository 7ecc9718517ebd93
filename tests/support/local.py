"""A `Generator` over a real engine in this process."""

import asyncio
from contextlib import contextmanager

from prefixserve.workers.engine.loop import EngineLoop
from support.api_server import ApiServer, generating_model
from support.engines import make_engine


class LocalGenerator:
    def __init__(self, engine):
        self.engine = engine
        self.loop = EngineLoop(engine, self._deliver)
        self.streams = {}

    async def card(self):
        return self.engine.card

    async def generate(self, request, timeout_s):
        search = await asyncio.to_thread(self.loop.prepare, request)
        stream = self.streams[request.id] = _Stream(self, request.id)
        self.loop.submit(search)
        return stream

    def _deliver(self, outputs):
        for output in outputs:
            if stream := self.streams.get(output.request_id):
                stream.put(output)


class _Stream:
    worker_id = "local"

    def __init__(self, generator, request_id):
        self._generator, self._id = generator, request_id
        self._queue, self._event_loop = asyncio.Queue(), asyncio.get_running_loop()

    def put(self, output):
        self._event_loop.call_soon_threadsafe(self._queue.put_nowait, output)

    async def __aiter__(self):
        while True:
            output = await self._queue.get()
            if output.error:
                raise output.error
            yield output
            if output.finished:
                return

    def close(self):
        if self._generator.streams.pop(self._id, None):
            self._generator.loop.cancel(self._id)


@contextmanager
def local_server(model, name="tiny", requests=None, **engine_settings):
    """An `ApiServer` for one engine, which it offers as `engine`."""
    generator = LocalGenerator(make_engine(model, **engine_settings))
    generator.loop.start()
    try:
        images = engine_settings.get("images")
        served = generating_model(model, generator, name, images, **requests or {})
        with ApiServer(served) as server:
            server.engine = generator.engine
            yield server
    finally:
        generator.loop.stop()

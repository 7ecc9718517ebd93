"""Two real routers and real workers in this process, with this module in the place of Serve."""

import asyncio
import threading
from collections import defaultdict
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
from ray.serve.config import HTTPOptions

from prefixserve.configs.keys import parse
from prefixserve.configs.settings import Settings
from prefixserve.deploy import platform
from prefixserve.router import cluster, replica
from prefixserve.router.frontend.lora.table import LocalStore
from prefixserve.router.table import store
from prefixserve.router.table.applications import Applications
from prefixserve.router.table.platform import settings_of
from prefixserve.workers.serving.replica import EncoderReplica, WorkerReplica
from support.cluster import Endpoint, free_port

ROUTERS = ("first", "second")


async def constructed(kind, *arguments):
    """Serve awaits a replica's `__init__` and `__del__`, which Python itself cannot."""
    made = object.__new__(type(kind.__name__, (kind,), {"__del__": lambda _: None}))
    await made.__init__(*arguments)
    return made


class FakeServe:
    """Runs one worker for each deployed entry that the table has awake."""

    def __init__(self, settings):
        self.platform = platform.ServePlatform(settings)
        self.stores = defaultdict(LocalStore)
        self.deployed = {"main": list(self.platform.configured)}
        self.workers = {}  # by entry id
        self.failures = {}
        self.main_status = "RUNNING"
        self.most_workers = 0
        self.routers = []

    def applications(self):
        listed = {}
        for name, entries in list(self.deployed.items()):
            deployments = {
                entry.deployments[0][1]: {
                    "replicas": [entry.id] if entry.id in self.workers else [],
                    "target_num_replicas": 0,
                    "message": self.failures.get(entry.id, ""),
                }
                for entry in entries
            }
            listed[name] = {"status": "RUNNING", "deployments": deployments}
        listed["main"]["status"] = self.main_status
        replicas = [{"replica_id": name, "state": "RUNNING"} for name in ROUTERS]
        listed["main"]["deployments"]["router"] = {"replicas": replicas}
        return listed

    async def scale(self):
        tables = store.TableStore(self.stores[store.NAME])
        while True:
            await asyncio.sleep(0.02)
            table = tables.read()
            deployed = [entry for each in list(self.deployed.values()) for entry in each]
            for entry in deployed:
                awake = (known := table.get(entry.id)) and known.has_workers
                if awake and entry.id not in (*self.workers, *self.failures):
                    await self._start(entry)
                elif not awake and (worker := self.workers.get(entry.id)):
                    await asyncio.shield(type(worker).__base__.__del__(worker))
                    del self.workers[entry.id]

    async def _start(self, entry):
        kind = EncoderReplica if entry.is_encoder else WorkerReplica
        try:
            self.workers[entry.id] = await constructed(kind, settings_of(entry), 30, 5)
        except ValueError as error:
            self.failures[entry.id] = f"A replica failed to start:\nValueError: {error}"
        self.most_workers = max(self.most_workers, len(self.workers))

    async def handshakes(self, handle, served_name=None):
        worker = self.workers.get(handle.entry_id)
        handshake = worker and await worker.make_handshake(served_name)
        return [handshake] if handshake else []

    async def ask_peers(self, method, *arguments):
        return [await getattr(router, method)(*arguments) for router in self.routers]


@contextmanager
def fake_serve(args):
    """Yields the `FakeServe`, whose `endpoints` lead to one router each."""
    names = iter(ROUTERS)

    class FakeApplications(Applications):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.can_change, self.router = True, next(names)
            self._main, self._router_deployment = "main", "router"

        def handles(self, entry):
            return [SimpleNamespace(entry_id=entry.id, shutdown_async=AsyncMock())]

    serve = FakeServe(parse(Settings, args | {"routers": 2, "log_requests": False}))
    serve.endpoints = [Endpoint(free_port()) for _ in ROUTERS]
    serve.platform.deploy = lambda entry, _, name: serve.deployed.update({name: [entry]})
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    serve.run = lambda work: asyncio.run_coroutine_threadsafe(work, loop).result()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replica, "Applications", FakeApplications)
        patch.setattr(replica, "_shared", serve.stores.__getitem__)
        patch.setattr(replica.RouterReplica, "_has_peers", True)
        patch.setattr(platform, "_memory_gb_elsewhere", platform.memory_gb)
        patch.setattr(cluster, "delete_application", serve.deployed.pop)
        patch.setattr(cluster, "step_controller", AsyncMock())
        for name in ("applications", "handshakes", "ask_peers"):
            patch.setattr(cluster, name, getattr(serve, name))
        scaling = asyncio.run_coroutine_threadsafe(serve.scale(), loop)
        try:
            for endpoint in serve.endpoints:
                http = HTTPOptions(port=endpoint.port)
                arguments = serve.platform.settings, serve.platform, {}, http
                serve.routers.append(serve.run(constructed(replica.RouterReplica, *arguments)))
            yield serve
        finally:
            scaling.cancel()
            for each in (*serve.routers, *serve.workers.values()):
                serve.run(type(each).__base__.__del__(each))
            loop.call_soon_threadsafe(loop.stop)
            thread.join()

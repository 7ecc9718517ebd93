"""A request meets one version of its model, whichever workers come and go."""

import asyncio
import json
import shutil
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from prometheus_client import CollectorRegistry

from prefixserve.configs.api import Limits
from prefixserve.configs.encoder import EncoderSettings
from prefixserve.configs.settings import FailoverSettings
from prefixserve.router.dispatch.encoders import EncoderDispatcher
from prefixserve.router.dispatch.reloading import FrontendReloader
from prefixserve.router.dispatch.telemetry.encoder_metrics import EncoderInstruments
from prefixserve.router.frontend.encoders import Reranker
from prefixserve.router.frontend.model import GeneratingModel
from prefixserve.router.frontend.options.options import Caller, Options
from prefixserve.workers.common.protocol.encoding import Encoded
from prefixserve.workers.common.protocol.errors import Unavailable
from prefixserve.workers.common.protocol.hashing import WorkerIdentity
from prefixserve.workers.common.protocol.version import FrontendVersion, ModelVersion
from prefixserve.workers.common.transport import link
from prefixserve.workers.models.checkpoint import Checkpoint
from prefixserve.workers.serving.links.encoder_server import EncoderServer
from prefixserve.workers.serving.replica import WorkerReplica
from support import fake_fleet
from support.engines import make_request
from support.fake_fleet import WORKER_INFO, FakeFleet, answer, until

pytestmark = pytest.mark.anyio

OURS, THEIRS = FrontendVersion("config", "ours"), FrontendVersion("config", "theirs")


def info_of(frontend, weights="old", code="1"):
    version = ModelVersion(frontend, weights)
    cache = replace(WORKER_INFO.identity, model=version.id)
    identity = WorkerIdentity(cache, *["fake"] * 6, code=code)
    return replace(WORKER_INFO, identity=cache, worker_identity=identity, version=version)


class Fleet(FakeFleet):
    """Expects `workers` of them, and starts with one for each of `infos`."""

    def __init__(self, *infos, workers=None, wait_s=30):
        super().__init__(workers or len(infos), {"worker_wait_s": wait_s})
        self._infos = infos

    async def __aenter__(self):
        for worker_info in self._infos:
            await self.add(worker_info)
        with mock.patch("prefixserve.router.dispatch.dispatcher.RESTART_S", 0):
            self.router = await self.add_router(restarted=True)
        await until(lambda: len(self.router.fleet.workers) == len(self._infos))
        return self

    async def add(self, worker_info):
        with mock.patch.object(fake_fleet, "WORKER_INFO", worker_info):
            return await self.add_worker()

    async def kill(self, name):
        del self.addresses[name]
        self.engines[name].alive = False
        self.servers[name]._hang_up()
        await until(lambda: name not in self.router.fleet.workers)

    async def begin(self, session, request):
        """A stream that has had its first token."""
        stream = await session.generate(request, None)
        self.engines[stream.worker_id].step()
        await until(lambda: stream.transcript.tokens)
        return stream


@pytest.fixture(autouse=True)
def quick_search(monkeypatch):
    for name in ("SEARCH_S", "RECHECK_S"):
        monkeypatch.setattr(f"prefixserve.router.dispatch.fleet.{name}", 0.005)


@pytest.fixture
def folder(tiny_model, tmp_path):
    return Path(shutil.copytree(tiny_model, tmp_path / "model"))


def front_end(fleet, folder):
    settings = fleet.model.model_copy(update={"model": str(folder)})
    model = GeneratingModel(settings, fleet.router)
    fleet.router.use_frontend(model.version)
    return settings, model


def stored(folder):
    return Checkpoint.open(str(folder)).frontend_version


def renumber(folder):
    """Swap the ids of two tokens, and return the new version."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return stored(folder)


async def test_a_front_ends_tokens_reach_no_worker_of_another_tokenizer(folder):
    old, new = stored(folder), renumber(folder)
    async with Fleet(info_of(old), info_of(new)) as fleet:
        _, model = front_end(fleet, folder)
        calls = [await model.complete(["ab"], Options(max_tokens=1), Caller()) for _ in range(8)]
        tasks = [asyncio.create_task(call.gather()) for call in calls]
        await until(lambda: sum(len(engine.jobs) for engine in fleet.engines.values()) == 8)
        assert not fleet.engines["w0"].jobs
        fleet.engines["w1"].step()
        await asyncio.gather(*tasks)


async def test_a_request_waits_for_a_worker_of_its_tokenizer():
    async with Fleet(info_of(THEIRS)) as fleet:
        fleet.router.use_frontend(OURS)
        asking = asyncio.create_task(fleet.router.session(OURS).generate(make_request([1]), None))
        assert not fleet.router.is_ready
        name = await fleet.add(info_of(OURS))
        assert (await asking).worker_id == name and fleet.router.is_ready


@pytest.mark.parametrize("has_met_one", [False, True])
async def test_without_such_a_worker_the_error_names_the_cause(has_met_one):
    async with Fleet(info_of(THEIRS), wait_s=0) as fleet:
        fleet.router.use_frontend(OURS)
        if has_met_one:
            await fleet.kill(await fleet.add(info_of(OURS)))
        with pytest.raises(Unavailable, match="another tokenizer or config"):
            await fleet.router.session(OURS).generate(make_request([1]), None)


@pytest.mark.parametrize("other", [info_of(OURS, "new"), info_of(OURS, code="2"), info_of(THEIRS)])
async def test_a_stream_ends_with_an_error_when_only_another_version_is_left(other):
    async with Fleet(info_of(OURS), wait_s=3600) as fleet:
        stream = await fleet.begin(fleet.router.session(OURS), make_request([1], n=2))
        await fleet.kill("w0")
        await fleet.add(other)
        with pytest.raises(Unavailable, match="another version cannot finish it"):
            await fleet.finish(stream)
        assert fleet.router.balancer.in_flight("w1") == 0


async def test_a_stream_passes_over_another_version_and_goes_on_under_its_own():
    async with Fleet(info_of(OURS), workers=2) as fleet:
        request = make_request([1])
        stream = await fleet.begin(fleet.router.session(OURS), request)
        await fleet.add(info_of(OURS, "new"))
        await fleet.kill("w0")
        own = await fleet.add(info_of(OURS))
        assert (await fleet.finish(stream)).deltas[0].token_ids == answer(request, 0)
        assert stream.worker_id == own


async def test_a_call_without_output_may_start_over_under_new_weights():
    async with Fleet(info_of(OURS), workers=2) as fleet:
        session = fleet.router.session(OURS)
        streams = [await session.generate(make_request([n]), None) for n in (1, 2)]
        new = await fleet.add(info_of(OURS, "new"))
        await fleet.kill("w0")
        await asyncio.gather(*map(fleet.finish, streams))
        assert [stream.worker_id for stream in streams] == [new, new]


async def test_each_call_uses_one_version_for_all_its_prompts(folder):
    async with Fleet(info_of(stored(folder)), info_of(stored(folder), "new")) as fleet:
        _, model = front_end(fleet, folder)
        calls = [await model.complete(["a", "b", "c"], Options(), Caller()) for _ in range(2)]
        async with aclosing(calls[0].stream()) as first, aclosing(calls[1].stream()) as second:
            reading = [asyncio.ensure_future(anext(stream)) for stream in (first, second)]
            await until(lambda: sum(len(engine.jobs) for engine in fleet.engines.values()) == 6)
            for engine in fleet.engines.values():
                prompts = [tuple(request.prompt) for request, _ in engine.jobs.values()]
                assert len(prompts) == len(set(prompts)) == 3
                engine.step()
            await asyncio.gather(*reading)


async def reconcile(fleet, settings):
    """The front ends that are installed, and the versions for which workers are asked to retire."""
    installed, retired_for = [], []

    async def retire(wanted):
        retired_for.append(wanted)

    await FrontendReloader(settings, fleet.router, installed.append, retire).reconcile()
    return installed, retired_for


async def test_a_router_follows_its_folder_once_half_of_its_workers_have(folder):
    async with Fleet(info_of(stored(folder)), info_of(stored(folder)), wait_s=0.05) as fleet:
        settings, old = front_end(fleet, folder)
        new = renumber(folder)
        name = await fleet.add(info_of(new))
        assert await reconcile(fleet, settings) == ([], [])
        await fleet.kill("w0")
        [model], retired_for = await reconcile(fleet, settings)
        assert retired_for == [new]
        assert model.tokenizer.encode_prompt("a", False) == old.tokenizer.encode_prompt("b", False)
        assert (await model.generator.generate(make_request([1]), None)).worker_id == name

        await fleet.kill("w1")
        with pytest.raises(Unavailable, match="send the request again"):
            await old.generator.generate(make_request([1]), None)


async def test_a_worker_retires_only_if_its_successor_would_match_the_router(folder):
    old = stored(folder)
    async with Fleet(info_of(old)) as fleet:
        replica = object.__new__(type("Unmanaged", (WorkerReplica,), {"__del__": lambda _: None}))
        replica._model = fleet.model.model_copy(update={"model": str(folder)})
        replica._worker_info = info_of(old)
        replica._server = fleet.servers["w0"]
        replica._grace_s = 60
        new = renumber(folder)
        for wanted in (old, THEIRS):
            await replica.retire_if_outdated(wanted)
            assert not replica._stopping

        request = make_request([1], 5)
        stream = await fleet.begin(fleet.router.session(old), request)
        await replica.retire_if_outdated(new)
        await until(lambda: not fleet.router.fleet.ready)
        await replica.check_health()  # Serve must not replace a worker that is still answering.
        assert (await fleet.finish(stream)).deltas[0].token_ids == answer(request)
        await replica._stopping
        with pytest.raises(RuntimeError, match="has changed"):
            await replica.check_health()


async def test_one_version_scores_all_the_pairs_of_a_call():
    def host(version):
        async def encode(request, on_queued):
            return Encoded(np.array([[version]], np.float32), 1)

        worker = mock.Mock(backend="fake", requests=0, waiting_tokens=0, encode=encode)
        worker.model.recipe = mock.Mock(reranks=True, task="score", max_tokens=16)
        worker.version.id = str(version)
        return EncoderServer(f"e{version}", worker, 30)

    servers = [host(1), host(2)]
    found = [link.make_handshake(await each.start("127.0.0.1", "node")) for each in servers]
    router = EncoderDispatcher(
        EncoderSettings(model="fake", workers=2),
        FailoverSettings(),
        lambda: asyncio.sleep(0, found),
        EncoderInstruments(CollectorRegistry()),
    )
    await router.start()
    try:
        scored = await Reranker("fake", router.encode).score(["q"] * 9, ["d"] * 9, Limits())
    finally:
        router.stop()
        await asyncio.gather(*(each.stop(0) for each in servers))
    assert scored.rows.flatten().tolist() in ([1] * 9, [2] * 9)

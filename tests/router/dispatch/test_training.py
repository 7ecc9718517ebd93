"""A trainer's routes over two routers and real engines. The oracle is a fresh engine."""

import asyncio
import json
import math
import pickle
import shutil
from contextlib import AsyncExitStack, asynccontextmanager, closing
from datetime import timedelta
from functools import partial
from pathlib import Path
from random import Random
from threading import Semaphore

import httpx
import pytest
import torch
import torch.distributed as dist
from prometheus_client import CollectorRegistry
from safetensors.torch import load_file

from prefixserve.configs.api import ApiSettings
from prefixserve.configs.settings import FailoverSettings, ModelSettings, Settings
from prefixserve.router.api.app import create_app
from prefixserve.router.dispatch import connection
from prefixserve.router.dispatch.generators import GeneratorDispatcher
from prefixserve.router.dispatch.telemetry.generation_metrics import (
    GenerationInstruments,
    GenerationMetrics,
)
from prefixserve.router.frontend.lora.table import LocalStore
from prefixserve.router.frontend.model import GeneratingModel
from prefixserve.router.routing.balancer import Balancer
from prefixserve.router.routing.policies import POLICIES
from prefixserve.router.table.sources import Sources
from prefixserve.workers.building.assembly import build_engine
from prefixserve.workers.common.protocol.control import Weights
from prefixserve.workers.common.protocol.messages import StageUpdate
from prefixserve.workers.common.transport import link
from prefixserve.workers.engine.loop import EngineLoop
from prefixserve.workers.parallel.group import Leader
from prefixserve.workers.serving.links.generator_server import GeneratorServer
from prefixserve.workers.serving.training import tensor_receiver
from support.api_server import FixedOperations
from support.engines import answer, make_engine
from support.fake_fleet import until
from support.ranks import ForkingLauncher

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("no_calibration")]

PROMPT = list(range(5, 45))
LENGTH = 12


@pytest.fixture(autouse=True)
def patient_routers(quick_clocks, monkeypatch):
    """Engines are built in this process, which may keep a worker from its heartbeats."""
    monkeypatch.setattr(connection, "SILENT_BEATS", 10_000)


@pytest.fixture(scope="module")
def fresh(two_models):
    """Returns the tokens and logprobs that a fresh engine gives on one of the models."""
    engines = [make_engine(model) for model in two_models]

    def rollout(index, prompt=PROMPT, length=LENGTH):
        delta = answer(engines[index], prompt, length, temperature=1.0, seed=7, logprobs=0)
        return delta.token_ids, [entry.logprob for entry in delta.logprobs]

    return rollout


class Cluster:
    """Routers with their HTTP applications, and workers with real engines, in this process."""

    def __init__(self, model, folder, stack, **settings):
        speculation = {"drafter": "none"}  # so that a step makes one token
        self.settings = ModelSettings(
            model=model,
            device="cpu",
            threads=1,
            kv_cache_gb=0.02,
            speculation=speculation,
            **settings,
        )
        self.servers, self.engines, self.routers = {}, {}, []
        self.steps = None  # if this is a semaphore, each step waits for it
        self._addresses = {}
        self._folder, self._stack, self._store = folder, stack, LocalStore()
        self._deployed_at = 1e9

    async def add_worker(self, node="shared"):
        name = f"w{len(self.servers)}"
        ranks = Leader(self.settings.tensor_parallel_size, ForkingLauncher())
        leader = self._stack.enter_context(closing(ranks))
        engine = self.engines[name] = build_engine(self.settings, leader=leader)
        submit = engine.runner.submit

        def throttled(step):
            if steps := self.steps:
                steps.acquire()
            return submit(step)

        engine.runner.submit = throttled
        server = self.servers[name] = GeneratorServer(
            name, engine.worker_info, partial(EngineLoop, engine), 100, 600, self._folder / node
        )
        self._addresses[name] = await server.start("127.0.0.1", node)
        self._stack.push_async_callback(server.stop, 0)
        await until(lambda: all(name in router.fleet.workers for router in self.routers))

    async def lose_worker(self, name):
        del self._addresses[name]
        self.servers[name]._hang_up()
        await until(lambda: all(name not in router.fleet.workers for router in self.routers))

    async def deploy_again(self):
        """Returns a client of a later deploy's router, which meets the earlier deploy's workers."""
        self._store = LocalStore()
        self._deployed_at += 60
        return await self.add_router()

    async def add_router(self):
        """Returns a client of a new router."""

        async def discover():
            return [link.make_handshake(address) for address in self._addresses.values()]

        metrics = GenerationMetrics(GenerationInstruments(CollectorRegistry()), "tiny")
        balancer = Balancer(POLICIES["predicted_time"], 16, Random(0))
        router = GeneratorDispatcher(self.settings, FailoverSettings(), balancer, discover, metrics)
        router.control.use_store(self._store, self._deployed_at)
        await router.start()
        await until(lambda: len(router.fleet.workers) == len(self._addresses))
        self.routers.append(router)
        self._stack.callback(router.stop)
        api = ApiSettings(access={"open_admin_routes": True})
        app = create_app(api, [GeneratingModel(self.settings, router)], FixedOperations())
        loading = {"folders": [str(self._folder.parent)]}  # which holds every test's files
        app.state.model_changes = Sources(Settings(models=[self.settings], loading=loading))
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")
        return await self._stack.enter_async_context(client)

    async def start_rollout(self, client, tokens, **fields):
        """Starts a rollout, and returns its task once it has so many tokens and waits for more."""
        self.steps = Semaphore(tokens)
        task = asyncio.create_task(generate(client, **fields))

        def received():
            workers = [worker for router in self.routers for worker in router.connections()]
            return [state.transcript.tokens for w in workers for state in w.requests.values()]

        await until(lambda: received() == [tokens])
        return task

    def unthrottle(self):
        steps, self.steps = self.steps, None
        if steps:
            steps.release(len(self.servers))

    async def when_told(self, call):
        """Runs an admin call, and lets the engines go on once every worker has heard of it."""
        task = asyncio.create_task(call)
        controls = [server._control for server in self.servers.values()]
        await until(lambda: not any(control.open.is_set() for control in controls))
        await asyncio.sleep(0)
        self.unthrottle()
        return await task


@asynccontextmanager
async def cluster_of(model, folder, workers=2, **settings):
    async with AsyncExitStack() as stack:
        cluster = Cluster(model, folder, stack, **settings)
        for _ in range(workers):
            await cluster.add_worker()
        try:
            yield cluster, await cluster.add_router()
        finally:
            cluster.unthrottle()


async def post(client, path, body=None, status=200):
    reply = await client.post(path, json=body)
    assert reply.status_code == status, reply.text
    return reply.json()


async def generate(client, max_tokens=LENGTH, **fields):
    params = {"seed": 7, "logprobs": 0, "max_tokens": max_tokens, "ignore_eos": True}
    body = {"token_ids": PROMPT, "sampling_params": params} | fields
    return (await post(client, "/inference/v1/generate", body))["choices"][0]


def bits(choice):
    return choice["token_ids"], [entry["logprob"] for entry in choice["logprobs"]["content"]]


def spans(choice):
    return [(span["version"], span["start"], span["end"]) for span in choice["weight_versions"]]


async def test_an_update_reaches_every_router_and_workers_that_start_later(
    two_models, fresh, tmp_path
):
    async with cluster_of(two_models[0], tmp_path) as (cluster, first):
        second = await cluster.add_router()
        assert bits(await generate(second)) == fresh(0)
        folder = shutil.copytree(two_models[1], tmp_path / "step")
        await post(first, "/update_weights", {"weight_dir": str(folder), "weight_version": 1})
        shutil.rmtree(folder)
        assert {engine.worker_info.weight_version for engine in cluster.engines.values()} == {"1"}
        assert bits(await generate(second)) == fresh(1)

        # Only the store remembers the update now.
        for router in cluster.routers:
            router.stop()
        cluster.routers.clear()
        await cluster.lose_worker("w0")
        await cluster.lose_worker("w1")
        await cluster.add_worker()
        third = await cluster.add_router()
        choice = await generate(third)
        assert (bits(choice), spans(choice)) == (fresh(1), [("1", 0, LENGTH)])
        assert (await third.get("/weight_info")).json()["weight_version"] == "1"

        # A worker that can get the weights from nowhere answers nothing.
        await cluster.add_worker(node="elsewhere")
        await until(lambda: cluster.routers[0].fleet.workers["w3"].control.error)
        await cluster.lose_worker("w2")
        cluster.routers[0]._failover = FailoverSettings(worker_wait_s=0.01)
        body = {"token_ids": PROMPT, "sampling_params": {}}
        refusal = await post(third, "/inference/v1/generate", body, 503)
        assert "could not load its weights" in refusal["error"]["message"]
        cluster.routers[0]._failover = FailoverSettings()
        await post(third, "/pause")
        await post(third, "/update_weights", {"weight_dir": two_models[0]})
        await post(third, "/resume")
        assert bits(await generate(third)) == fresh(0)


async def test_a_deploy_ends_an_update_and_a_pause_and_takes_new_ones(two_models, fresh, tmp_path):
    async with cluster_of(two_models[0], tmp_path, workers=1) as (cluster, old):
        assert cluster.servers["w0"]._control.status.state.serial == 0  # A start moves no worker.
        await post(old, "/update_weights", {"weight_dir": two_models[1]})
        await post(old, "/pause")
        new = await cluster.deploy_again()
        assert (await new.get("/is_paused")).json() == {"is_paused": False}
        assert bits(await generate(new)) == fresh(0)
        await post(new, "/update_weights", {"weight_dir": two_models[1]})
        assert bits(await generate(new)) == fresh(1)


async def test_an_update_reads_only_the_folders_that_a_load_may(two_models, tmp_path):
    async with cluster_of(two_models[0], tmp_path, workers=1) as (_, client):
        outside = str(tmp_path / ".." / ".." / "elsewhere")
        refusal = await post(client, "/update_weights", {"weight_dir": outside}, 403)
        assert "loading.folders" in refusal["error"]["message"]


async def test_an_update_that_one_worker_cannot_load_moves_none(two_models, fresh, tmp_path):
    async with cluster_of(two_models[0], tmp_path) as (cluster, client):

        def fail(_):
            raise MemoryError("no room for two models")

        cluster.engines["w1"].weights._load = fail
        refusal = await post(client, "/update_weights", {"weight_dir": two_models[1]}, 400)
        assert "no room for two models" in refusal["error"]["message"]
        await cluster.lose_worker("w1")
        assert bits(await generate(client)) == fresh(0)
        await until(
            lambda: [path.name for path in (tmp_path / "shared").iterdir()] in ([], ["lock"])
        )


async def test_under_a_budget_the_weights_are_never_held_twice(two_models, fresh, tmp_path):
    async with cluster_of(two_models[0], tmp_path, workers=1) as (cluster, client):
        control = cluster.routers[0].control
        control.within_budget = True
        engine = cluster.engines["w0"]
        load, held_twice = engine.weights._load, []

        def watched(files):
            held_twice.append(hasattr(engine.runner, "decoder"))
            return load(files)

        engine.weights._load = watched
        await post(client, "/update_weights", {"weight_dir": str(tmp_path / "missing")}, 400)
        rollout = await cluster.start_rollout(client, 5)
        await cluster.when_told(post(client, "/update_weights", {"weight_dir": two_models[1]}))
        assert bits(await rollout) == fresh(0)
        assert bits(await generate(client)) == fresh(1)
        await post(client, "/sleep?level=1")
        await post(client, "/update_weights", {"weight_dir": two_models[0]})
        assert (await client.get("/is_sleeping")).json() == {"is_sleeping": True}
        await post(client, "/wake_up")

        # The router dies once the worker has staged an update, and before it has stored that.
        other = await cluster.add_router()
        stage = StageUpdate("task", Weights("lost", two_models[1]), within_budget=True)
        await control._ask(control._governed(), stage)
        held = asyncio.create_task(generate(other))
        await until(lambda: cluster.servers["w0"].requests)
        cluster.routers[0].stop()
        assert bits(await held) == fresh(0)
        assert held_twice == [False] * 5


async def test_a_rollout_is_replayed_from_its_versions_and_seed(two_models, fresh, tmp_path):
    async with cluster_of(two_models[0], tmp_path) as (cluster, client):
        await post(
            client, "/update_weights", {"weight_dir": two_models[0], "weight_version": "old"}
        )
        rollout = await cluster.start_rollout(client, 5)
        await cluster.when_told(post(client, "/pause?mode=keep&clear_cache=false"))
        assert (await client.get("/is_paused")).json() == {"is_paused": True}
        await post(
            client, "/update_weights", {"weight_dir": two_models[1], "weight_version": "new"}
        )
        [holder] = [name for name, server in cluster.servers.items() if server.requests]
        await cluster.lose_worker(holder)
        assert not rollout.done()
        await post(client, "/resume")
        choice = await rollout
        assert spans(choice) == [("old", 0, 5), ("new", 5, LENGTH)]
        before = fresh(0, length=5)
        after = fresh(1, PROMPT + before[0], LENGTH - 5)
        assert bits(choice) == (before[0] + after[0], before[1] + after[1])


async def test_without_a_pause_a_running_request_finishes_on_its_version(
    two_models, fresh, tmp_path
):
    async with cluster_of(two_models[0], tmp_path, workers=1) as (cluster, client):
        control = cluster.routers[0].control
        change, rollouts = control._change, []

        async def change_during_a_rollout(**changes):
            rollouts.append(await cluster.start_rollout(client, 5))
            await cluster.when_told(change(**changes))

        control._change = change_during_a_rollout
        await post(client, "/update_weights", {"weight_dir": two_models[1]})
        assert bits(await rollouts[0]) == fresh(0)
        assert bits(await generate(client)) == fresh(1)


async def test_an_aborted_request_ends_with_the_tokens_that_it_has(two_models, fresh, tmp_path):
    async with cluster_of(two_models[0], tmp_path, workers=1) as (cluster, client):
        rollout = await cluster.start_rollout(client, 5, request_id="mine")
        assert (await post(client, "/abort_requests", {"request_ids": ["other"]}))["aborted"] == 0
        assert (await post(client, "/abort_requests", {"request_ids": ["mine"]}))["aborted"] == 1
        choice = await rollout
        assert (choice["finish_reason"], bits(choice)) == ("abort", fresh(0, length=5))
        cluster.unthrottle()

        # Anthropic's protocol has no such finish reason.
        await post(client, "/pause")
        body = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 4}
        held = asyncio.create_task(post(client, "/v1/messages", body, 503))
        await until(lambda: cluster.servers["w0"].requests)
        await post(client, "/abort_requests")
        assert "aborted" in (await held)["error"]["message"]
        for path in ("/pause?mode=soon", "/pause?mod=keep", "/sleep?level=3", "/wake_up?tags=x"):
            await post(client, path, status=400)


def broadcast(group, tensors, packed_bytes):
    """Sends tensors as vLLM's trainers pack them."""
    chunk = []
    for index, tensor in enumerate(tensors, 1):
        chunk.append(tensor.flatten().view(torch.uint8))
        if sum(map(len, chunk)) > packed_bytes or index == len(tensors):
            group.broadcast(torch.cat(chunk), 0).wait()
            chunk = []


async def test_tensors_sent_over_gloo_reach_every_rank_of_a_sleeping_fleet(
    two_models, fresh, tmp_path
):
    async with cluster_of(two_models[0], tmp_path, 1, tensor_parallel_size=2) as (cluster, client):
        await cluster.add_worker()
        timeout = timedelta(seconds=60)
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        assert (await client.get("/get_world_size")).json() == {"world_size": 1}
        info = {"master_address": "127.0.0.1", "master_port": store.port, "world_size": 2}
        info |= {"rank_offset": 1, "packed": True, "packed_buffer_size_bytes": 100_000}
        group, _ = await asyncio.gather(
            asyncio.to_thread(dist.ProcessGroupGloo, store, 0, 2, timeout),
            post(client, "/init_weight_transfer_engine", {"init_info": info}),
        )

        async def send(tensors, status=200):
            described = {
                "names": list(tensors),
                "dtype_names": ["float32"] * len(tensors),
                "shapes": [list(tensor.shape) for tensor in tensors.values()],
            }
            await post(client, "/start_weight_update")
            await asyncio.gather(
                asyncio.to_thread(broadcast, group, list(tensors.values()), 100_000),
                post(client, "/update_weights", {"update_info": described}, status),
            )
            await post(client, "/finish_weight_update", {"weight_version": "sent"}, status)

        tensors = load_file(Path(two_models[1], "model.safetensors"))
        await send({"unknown": torch.zeros(3)} | tensors, 400)
        assert bits(await generate(client)) == fresh(0)

        await post(client, "/sleep?level=2")
        held = asyncio.create_task(generate(client))
        await post(client, "/wake_up?tags=weights")
        assert (await client.get("/is_sleeping")).json() == {"is_sleeping": True}
        await send(tensors)
        await post(client, "/wake_up?tags=kv_cache")
        choice = await held
        assert (bits(choice), spans(choice)) == (fresh(1), [("sent", 0, LENGTH)])
        await cluster.lose_worker("w0")  # the one that received them
        assert bits(await generate(client)) == fresh(1)


async def test_the_generate_route_gives_ranks_and_masks_as_trl_reads_them(two_models, tmp_path):
    requests = {"logprobs_mode": "processed_logprobs", "return_sampling_mask": True}
    async with cluster_of(two_models[0], tmp_path, workers=1, requests=requests) as (_, client):
        config = (await client.get("/server_info?config_format=json")).json()["vllm_config"]
        assert requests.items() <= config["model_config"].items()
        assert (await client.get("/inference/v1/generate")).status_code == 405
        params = {"top_k": 3, "logprobs": 3, "n": 2, "max_tokens": 6, "output_kind": 2, "seed": 1}
        choice = await generate(client, sampling_params=params, features=None)
        entries = choice["logprobs"]["content"]
        assert [entry["token_id"] for entry in entries] == choice["token_ids"]
        for entry, mask in zip(entries, choice["sampling_mask"], strict=True):
            top = entry["top_logprobs"]
            assert sorted(each["token_id"] for each in top) == mask
            assert sum(math.exp(each["logprob"]) for each in top) == pytest.approx(1)
        bare = await generate(client, sampling_params=params | {"logprobs": 0})
        assert [each["rank"] for each in bare["logprobs"]["content"]] == [
            e["rank"] for e in entries
        ]
        assert (await generate(client))["sampling_mask"] is None

        body = {"token_ids": PROMPT, "sampling_params": params | {"n": 1}, "stream": True}
        lines = (await client.post("/inference/v1/generate", json=body)).text.splitlines()
        parts = [json.loads(line[6:])["choices"][0] for line in lines if line.startswith("data: {")]
        for field in ("token_ids", "sampling_mask"):
            assert [each for part in parts for each in part[field]] == choice[field]
        assert parts[-1]["weight_versions"] == choice["weight_versions"]


def test_an_nccl_id_is_read_without_running_its_pickle():
    unique_id = tensor_receiver._NcclId.from_buffer_copy(bytes(range(128)))
    assert tensor_receiver.nccl_id_in(pickle.dumps(unique_id)) == bytes(range(128))

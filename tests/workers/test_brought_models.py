"""The promise for vision towers and transformers' modules, under tiers, preemption and failover."""

import asyncio
from dataclasses import replace
from functools import cache, partial
from itertools import count

import peft
import pytest
import transformers
from prometheus_client import CollectorRegistry

from prefixserve.configs.settings import FailoverSettings, ModelSettings
from prefixserve.router.dispatch import connection
from prefixserve.router.dispatch.generators import GeneratorDispatcher
from prefixserve.router.dispatch.telemetry.generation_metrics import (
    GenerationInstruments,
    GenerationMetrics,
)
from prefixserve.router.routing.balancer import Balancer
from prefixserve.router.routing.policies import predicted_time
from prefixserve.workers.common.protocol.peers import Fetch
from prefixserve.workers.common.transport import link
from prefixserve.workers.engine.loop import EngineLoop
from prefixserve.workers.serving.links.generator_server import GeneratorServer
from support.adapters import save_adapter
from support.checkpoints import save_model
from support.engines import ON_GPU, make_request, merge, run
from support.fake_fleet import until
from support.fake_runner import FixedCosts
from support.images import noise
from support.shrunk import random_checkpoint_model, shrunk
from support.tiered import Worker, evict_all, tiered_engine
from support.vision_families import ServedFamily

pytestmark = pytest.mark.skipif(ON_GPU, reason="a GPU's matrix products vary with the batch")

# M-RoPE with deepstack, M-RoPE with recurrent state, and two-way attention in sliding layers
TOWERS = ["qwen3_vl", "qwen3_5", "gemma3"]
THROUGH_TRANSFORMERS = ["gpt2", "cohere2"]  # learned positions, and sliding windows
ENDING = " Say which of the two is the taller one, and then say why."


class TextFamily:
    """A model that runs through transformers, with the part of `ServedFamily` that is used here."""

    def __init__(self, name, folder):
        fields = shrunk(transformers.AutoConfig.for_model(name).to_dict())
        config = transformers.AutoConfig.for_model(**fields)
        self.model = save_model(folder, random_checkpoint_model(config))

    def request(self, *items, max_tokens, **fields):
        texts = (item.encode() if isinstance(item, str) else item.tobytes()[:20] for item in items)
        prompt = [3 + byte for text in texts for byte in text]
        return make_request(prompt, max_tokens, logprobs=0, **fields)


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    @cache
    def of(name):
        kind = ServedFamily if name in TOWERS else TextFamily
        return kind(name, tmp_path_factory.mktemp(name))

    return of


@pytest.fixture(scope="module", params=TOWERS + THROUGH_TRANSFORMERS)
def family(request, families):
    return families(request.param)


def engine_of(family, **settings):
    defaults = {"max_step_tokens": 40, "kv_cache_gb": 0.004, "max_running_sequences": 4}
    return tiered_engine(family.model, **defaults | settings)


def question(family, seed=0, more="", **fields):
    images = noise(seed, (101, 37)), noise(seed + 50, (23, 61))
    fields = {"max_tokens": 24, "temperature": 1.0} | fields
    return family.request(images[0], " or ", images[1], ENDING + more, **fields)


@pytest.fixture(scope="module")
def expected(family):
    """The answers to three questions and to a follow-up of the first, each computed alone."""
    engine = engine_of(family, max_step_tokens=256)
    requests = [*(question(family, seed) for seed in range(3)), question(family, more=" Again.")]
    return [run(engine, replace(each, salt=each.id))[0].deltas for each in requests]


def encodings(engine):
    """Return a list that gains an item whenever the engine's vision tower, if any, runs."""
    tiles = []
    if engine.runner.images:
        engine.runner.images.tower.register_forward_hook(lambda *_: tiles.append(1))
    return tiles


def test_a_prompt_comes_back_from_each_tier_with_no_image_encoded(family, expected, tmp_path):
    disk = {"kv_disk": {"path": str(tmp_path)}, "images": {"feature_cache_mb": 0}}

    async def check(worker, tier, **fields):
        tiles = encodings(worker.engine)
        output = await worker.run(question(family, **fields))
        assert output.deltas == expected[0] and not tiles
        assert output.prefill.cached_tokens >= 64 and worker.tiers.stats[tier].loads == 1
        await worker.settle()

    async def main():
        async with Worker(engine_of(family, kv_host_gb=0.05, **disk)) as first:
            await first.run(question(family))
            await first.call(evict_all)
            await first.run(question(family, 1))
            await check(first, "host")
            async with Worker(engine_of(family)) as second:
                blocks = (len(question(family).prompt) - 1) // 16
                await check(second, "peer", fetch=Fetch(first.peer, blocks))
        async with Worker(engine_of(family, **disk)) as restarted:
            await check(restarted, "disk")

    asyncio.run(main())


def test_preemption_and_a_draft_model_change_no_bit(family, expected):
    speculation = {"drafter": "model", "draft_model": family.model, "max_drafts": 1}
    settings = {"max_step_tokens": 256, "images": {"feature_cache_mb": 0}}
    engine = engine_of(family, speculation=speculation, **settings)
    engine.speculator._costs = FixedCosts()
    engine.speculator._drafters[1]._costs = FixedCosts(0.001)
    states = [engine.prepare(question(family, seed)) for seed in range(3)]
    for state in states:
        images = state.seq_group.images
        while images and not images.ready(0):  # so that all three start together
            images.encode()
        engine.add(state)
    pool, submit, taken = engine.scheduler.pool, engine.runner.submit, []

    def submit_and_crowd(step):
        """Take all free blocks once all three decode, and give them back after a preemption."""
        if engine.stats.preemptions:
            while taken:
                pool.release(taken.pop())
        elif len(step.decodes) == len(states):
            taken.extend(pool.allocate() for _ in range(pool.available))
        return submit(step)

    engine.runner.submit = submit_and_crowd
    outputs = {}
    while not engine.idle:
        merge(outputs, engine.step())
    assert [outputs[state.request.id].deltas for state in states] == expected[:3]
    assert engine.stats.preemptions and engine.stats.drafts


def test_a_follow_up_is_routed_to_its_cache_and_survives_that_workers_loss(
    family, expected, monkeypatch
):
    monkeypatch.setattr(link, "HEARTBEAT_S", 0.02)
    monkeypatch.setattr(connection, "SILENT_BEATS", 3000)
    engines = {name: engine_of(family, images={"feature_cache_mb": 0}) for name in ("a", "b")}
    tiles = {name: encodings(engine) for name, engine in engines.items()}
    servers = {
        name: GeneratorServer(name, engine.worker_info, partial(EngineLoop, engine), 8, 60)
        for name, engine in engines.items()
    }

    def crash_after(engine, steps):
        submit, done = engine.runner.submit, count()

        def submit_or_crash(step):
            assert next(done) < steps, "This crash is the test's."
            return submit(step)

        engine.runner.submit = submit_or_crash

    async def ask(router, request):
        stream = await router.generate(request, request.stops.max_tokens)
        worker = stream.worker_id
        merged, *later = [output async for output in stream]
        for output in later:
            merged.extend(output)
        return worker, merged

    async def main():
        addresses = [await server.start("127.0.0.1", "node") for server in servers.values()]
        handshakes = list(map(link.make_handshake, addresses))
        registry = CollectorRegistry()
        router = GeneratorDispatcher(
            ModelSettings(model="tiny", workers=2),
            FailoverSettings(),
            Balancer(predicted_time, 16),
            lambda: asyncio.sleep(0, handshakes),
            GenerationMetrics(GenerationInstruments(registry), "tiny"),
        )
        await router.fleet.start()
        await until(lambda: len(router.fleet.workers) == 2)
        holder, _ = await ask(router, question(family))
        await until(lambda: len(router.balancer.index) >= len(question(family).prompt) // 16)
        tiles[holder].clear()
        crash_after(engines[holder], 6)
        worker, output = await ask(router, question(family, more=" Again."))
        assert (worker, tiles[holder]) == (holder, []) and output.prefill.cached_tokens >= 64
        [found], [alone] = output.deltas, expected[3]
        assert (found.text, found.logprobs) == (alone.text, alone.logprobs)
        assert registry.get_sample_value("prefixserve_failovers_total", {"model": "tiny"}) == 1
        router.fleet.stop()
        await asyncio.gather(*(server.stop(0) for server in servers.values()))

    asyncio.run(main())


@pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's advice on tied weights
@pytest.mark.parametrize("name", TOWERS)
def test_an_adapter_sees_images_as_under_peft(name, families, tmp_path, monkeypatch):
    family = families(name)

    def base():
        return transformers.AutoModelForImageTextToText.from_pretrained(family.model)

    targets = r".*language_model.*\.(q_proj|down_proj|embed_tokens)|lm_head"
    adapter = save_adapter(tmp_path, base(), target_modules=targets)
    engine = engine_of(family, lora={"folder": "."})
    items = noise(0, (101, 37)), " or ", noise(1, (23, 61)), "?"
    requests = [family.request(*items, adapter=each) for each in (None, adapter)]
    plain, adapted = (output.deltas[0] for output in run(engine, *requests))
    for delta, model in (
        (plain, base()),
        (adapted, peft.PeftModel.from_pretrained(base(), tmp_path)),
    ):
        monkeypatch.setattr(family.oracle, "model", model.eval())
        logprobs = family.oracle.logprobs(family.oracle.inputs(*items), delta.token_ids)
        assert [each.logprob for each in delta.logprobs] == pytest.approx(logprobs, abs=1e-3)
    assert plain.logprobs != adapted.logprobs

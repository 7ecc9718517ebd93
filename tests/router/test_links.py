"""Real workers give the same answers over a link as in the caller's process."""

import asyncio
from contextlib import asynccontextmanager
from functools import partial

from prometheus_client import CollectorRegistry

from prefixserve.configs.encoder import EncoderSettings
from prefixserve.configs.settings import FailoverSettings, ModelSettings
from prefixserve.router.dispatch.encoders import EncoderDispatcher
from prefixserve.router.dispatch.generators import GeneratorDispatcher
from prefixserve.router.dispatch.telemetry.encoder_metrics import EncoderInstruments
from prefixserve.router.dispatch.telemetry.generation_metrics import (
    GenerationInstruments,
    GenerationMetrics,
)
from prefixserve.router.routing.balancer import Balancer
from prefixserve.router.routing.policies import predicted_time
from prefixserve.workers.common.protocol.encoding import EmbedRequest
from prefixserve.workers.common.protocol.requests import Beams, Request, Sampling, Stops
from prefixserve.workers.common.transport import link
from prefixserve.workers.engine.loop import EngineLoop
from prefixserve.workers.serving.links.encoder_server import EncoderServer
from prefixserve.workers.serving.links.generator_server import GeneratorServer
from support.encoders import encode, save_tiny_encoder, start_worker
from support.engines import make_engine, run

PROMPT = list(range(5, 45))
REQUESTS = [
    Request(
        "a", PROMPT, Stops(6), Sampling((1.0, 0.0), 2**64 - 1), logprobs=2, prompt_logprobs=True
    ),
    Request("b", PROMPT, Stops(6, strings=("\ud800",)), Sampling(seed=1), salt="\udfff"),
    Request("c", PROMPT, Stops(4), beams=Beams(3), logprobs=0),
]


@asynccontextmanager
async def linked(host, make_router):
    found = [link.make_handshake(await host.start("127.0.0.1", "node"))]
    router = make_router(lambda: asyncio.sleep(0, found))
    await router.fleet.start()
    try:
        yield router
    finally:
        router.fleet.stop()
        await host.stop(0)


def test_a_generator_answers_alike(tiny_model):
    engine, model = make_engine(tiny_model), ModelSettings(model="tiny")
    expected = [run(engine, request)[0] for request in REQUESTS]
    host = GeneratorServer("w", engine.worker_info, partial(EngineLoop, engine), 8, 60)
    balancer = Balancer(predicted_time, engine.worker_info.capacity.block_size)
    meter = GenerationMetrics(GenerationInstruments(CollectorRegistry()), "tiny")
    make_router = partial(GeneratorDispatcher, model, FailoverSettings(), balancer, meter=meter)

    async def ask():
        async with linked(host, make_router) as router:
            assert await router.worker_info() == engine.worker_info
            for request, alone in zip(REQUESTS, expected, strict=True):
                first, *rest = [output async for output in await router.generate(request, 20)]
                for output in rest:
                    first.extend(output)
                for delta in first.deltas:  # Only a router adds the versions.
                    [span] = delta.weight_versions
                    assert span.model_version == engine.worker_info.version.id
                    assert (span.start, span.end) == (0, len(delta.token_ids))
                    delta.weight_versions = None
                assert (first.deltas, first.prefill.logprobs) == (
                    alone.deltas,
                    alone.prefill.logprobs,
                )

    asyncio.run(ask())


def test_an_encoder_answers_alike(tmp_path):
    worker, request = start_worker(save_tiny_encoder(tmp_path)), EmbedRequest(["one", "and two"])
    expected = encode(worker, request)
    settings = EncoderSettings(model="tiny"), FailoverSettings()
    instruments = EncoderInstruments(CollectorRegistry())
    make_router = partial(EncoderDispatcher, *settings, instruments=instruments)

    async def ask():
        async with linked(EncoderServer("e", worker, 60), make_router) as router:
            return await router.encode(request)

    answer = asyncio.run(ask())
    assert (answer.rows.tolist(), answer.tokens) == (expected.rows.tolist(), expected.tokens)

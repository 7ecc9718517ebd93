"""Whether a router's memory stays flat under many requests, each with a salt of its own.

This process is the router: its listener, API, front end and dispatcher, without Ray. Another holds
the clients, and a worker's real host over an engine that answers at once and evicts old blocks.
"""

import argparse
import asyncio
import json
import logging
import multiprocessing
import os
import statistics
import sys
import time
from collections import Counter, deque
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import psutil
import uvloop
from prometheus_client import CollectorRegistry
from ray.serve.config import HTTPOptions

from prefixserve.configs.api import ApiSettings
from prefixserve.configs.settings import FailoverSettings, ModelSettings
from prefixserve.router.api.app import create_app
from prefixserve.router.api.server.listener import Listener, bind
from prefixserve.router.dispatch.generators import GeneratorDispatcher
from prefixserve.router.dispatch.telemetry.generation_metrics import (
    GenerationInstruments,
    GenerationMetrics,
)
from prefixserve.router.frontend.model import GeneratingModel
from prefixserve.router.log_context import request_log
from prefixserve.router.routing.balancer import Balancer
from prefixserve.router.routing.policies import POLICIES
from prefixserve.workers.common.gc_tuning import calm_collector
from prefixserve.workers.common.transport import link
from prefixserve.workers.serving.links.generator_server import GeneratorServer

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.measure import print_table, save_json
from support.api_server import FixedOperations
from support.fake_fleet import WORKER_INFO, FakeLoop

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLIENTS, SAMPLES = 32, 100
LEAVES, INVALID, LONG, TOOL = 1, 2, 3, 5  # a request's number, modulo 20
SCHEMAS = 0, 10, 15


class EagerLoop(FakeLoop):
    def __init__(self, deliver):
        super().__init__(deliver)
        self._order = deque()

    def drain(self):
        events, load = super().drain()
        self._order.extend(events.stored)
        removed = [
            self._order.popleft() for _ in range(len(self._order) - WORKER_INFO.capacity.blocks)
        ]
        self.held.difference_update(removed)
        return replace(events, removed=tuple(removed)), load

    def submit(self, request):
        if not self.jobs:
            asyncio.get_running_loop().call_soon(self._keep_stepping)
        super().submit(request)

    def _keep_stepping(self):
        self.step()
        if self.jobs:
            asyncio.get_running_loop().call_soon(self._keep_stepping)


def http_request(number):
    kind, text = number % 20, f"Question {number}: what comes next, and why is that so? "
    messages = [{"role": "user", "content": text * (80 if kind == LONG else 1)}]
    body = {"max_tokens": 2, "stream": number % 2 == 1, "cache_salt": f"salt {number}"}
    path, schema = "chat/completions", {"properties": {f"p{number}": {"maximum": number}}}
    if kind in SCHEMAS:
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    elif kind == TOOL:
        function = {"name": f"f{number}", "parameters": schema, "strict": True}
        body["tools"] = [{"type": "function", "function": function}]
    elif kind == INVALID:
        body["model"] = f"model {number}"
    elif kind in (7, 8):
        path = "messages"
    body |= {"messages": messages}
    if kind in (11, 12):
        path, body = "responses", {"input": text, "max_output_tokens": 2, "stream": kind == 11}
    data = json.dumps(body).encode()
    head = f"POST /v1/{path} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(data)}\r\n\r\n"
    return head.encode() + data


async def client(port, numbers, statuses, done):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    for number in numbers:
        writer.write(http_request(number))
        if number % 20 == LEAVES:
            await asyncio.sleep(number % 7 / 100)
            writer.close()
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            statuses["left"] += 1
        else:
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            if length := head.partition("content-length: ")[2].partition("\r")[0]:
                await reader.readexactly(int(length))
            else:
                await reader.readuntil(b"0\r\n\r\n")
            statuses[head.split()[1]] += 1
        done.value += 1
    writer.close()


async def surround(pipe, total, seconds, done):
    host = GeneratorServer("fake", replace(WORKER_INFO, vocabulary=49152), EagerLoop, 512, 30)
    pipe.send(link.make_handshake(await host.start("127.0.0.1", "node")))
    port, statuses = await asyncio.to_thread(pipe.recv), Counter()
    deadline = time.monotonic() + seconds
    numbers = takewhile(lambda _: time.monotonic() < deadline, range(total))
    await asyncio.gather(*(client(port, numbers, statuses, done) for _ in range(CLIENTS)))
    pipe.send(dict(statuses))
    await asyncio.to_thread(pipe.recv)
    await host.stop(0)


def run_surroundings(*given):
    uvloop.run(surround(*given))


async def route(pipe, total, done):
    handshake, model = pipe.recv(), ModelSettings(model=MODEL)

    async def discover():
        return [handshake]

    balancer = Balancer(POLICIES["predicted_time"], WORKER_INFO.identity.block_size)
    meter = GenerationMetrics(GenerationInstruments(CollectorRegistry()), model.name)
    dispatcher = GeneratorDispatcher(model, FailoverSettings(), balancer, discover, meter)
    operations = FixedOperations()
    operations.refusals = deque(maxlen=1)
    app = create_app(ApiSettings(), [GeneratingModel(model, dispatcher)], operations)
    await dispatcher.start()
    request_log.setLevel(logging.INFO)
    request_log.addHandler(logging.FileHandler(os.devnull))
    request_log.propagate = False
    with bind("127.0.0.1", 0) as free:
        port = free.getsockname()[1]
    listener = Listener(app, HTTPOptions(host="127.0.0.1", port=port, keep_alive_timeout_s=90), 1)
    await listener.start(shared=False)
    calm_collector()
    pipe.send(port)
    samples = []
    while not pipe.poll():
        await asyncio.sleep(0.05)
        if done.value >= (len(samples) + 1) * total // SAMPLES:
            samples.append(
                (psutil.Process().memory_full_info().uss / 1e6, sys.getallocatedblocks())
            )
            print(f"{done.value}: {samples[-1][0]:.1f} MB, {samples[-1][1]}", file=sys.stderr)
    statuses = await asyncio.to_thread(pipe.recv)
    await listener.stop()
    dispatcher.stop()
    pipe.send(None)
    return samples, statuses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=200_000)
    parser.add_argument("--seconds", type=float, default=3600, help="stop early after so long")
    parser.add_argument("--json")
    options = parser.parse_args()
    # After a fork, a page would turn private here whenever the other process wrote to its copy.
    spawning = multiprocessing.get_context("spawn")
    (ours, theirs), done = spawning.Pipe(), spawning.RawValue("q")
    given = theirs, options.requests, options.seconds, done
    spawning.Process(target=run_surroundings, args=given, daemon=True).start()
    samples, statuses = uvloop.run(route(ours, options.requests, done))
    rows, quarter = [], len(samples) // 4
    for name, series in zip(
        ("Private MB", "Python objects"), zip(*samples, strict=True), strict=True
    ):
        medians = [
            statistics.median(series[at : at + quarter]) for at in range(0, 4 * quarter, quarter)
        ]
        growth = f"{medians[3] / medians[1] - 1:.2%}"
        rows.append((name, *(f"{each:,.1f}" for each in medians), growth))
    print_table(["Median", "Warm-up", "2nd quarter", "3rd", "4th", "Growth"], rows)
    print(f"{done.value} requests: {statuses}")
    save_json(options.json, {"requests": done.value, "statuses": statuses, "samples": samples})


if __name__ == "__main__":
    main()

"""Mixed traffic and worker kills for 20 minutes: no failure, no leaked block, no growing memory."""

import argparse
import asyncio
import json
import math
import random
import statistics
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import httpx
import jsonschema
import psutil

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.measure import print_table, spec_bench
from support.cluster import ENCODER, Server, kill, wait_for

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KV_CACHE_GB = 0.125  # full within the warm-up, and small enough for evictions and preemptions
MAX_GROWTH = 0.03  # from the second quarter of the run to the last
SAMPLES = 240
WATCHED = ("Router", "Worker", "Encoder", "Ray and the command")
NO_SCHEMA = {"schema": {"type": 1}, "strict": True}
BAD_BODIES = [
    (400, {"messages": []}),
    (400, {"temperature": -1}),
    (400, {"temperature": math.nan}),
    (400, {"max_tokens": 10**6}),
    (400, {"stop_token_ids": [10**9]}),
    (400, {"no_such_field": 1}),
    (400, {"messages": [{"role": "user", "content": "too long " * 9000}], "stream": True}),
    (400, {"response_format": {"type": "json_schema", "json_schema": NO_SCHEMA}}),
    (404, {"model": "absent"}),
]


def user(text):
    return {"role": "user", "content": text}


class Traffic:
    """Each public method is one kind of client, and raises if the server lets it down."""

    def __init__(self, server, questions):
        self._client, self._questions = server.async_client(), questions
        self._http = httpx.AsyncClient(base_url=server.url, timeout=120, trust_env=False)
        self._first_answers = {}

    async def chat(self, rng):
        question = rng.choice(self._questions)
        messages, salt = [], {"cache_salt": f"tenant {rng.randrange(4)}"}
        for turn in [*question["turns"], "Go on."][:2]:
            messages.append(user(turn[:1200]))
            options = {"n": rng.choice([1, 1, 2]), "logprobs": rng.random() < 0.2}
            options |= {"temperature": rng.choice([0, 0.8]), "seed": rng.getrandbits(32)}
            text = await self._stream(messages, rng.randint(8, 96), extra_body=salt, **options)
            messages.append({"role": "assistant", "content": text})

    async def repeat(self, rng):
        seed = rng.randrange(4)
        text = await self._stream([user("Tell me a story.")], 48, seed=seed)
        assert text == self._first_answers.setdefault(seed, text), "a seeded answer changed"

    async def beams(self, rng):
        search = {"use_beam_search": True, "beam_width": rng.randint(2, 4)}
        [choice] = (await self._create([user(self._text(rng))], 24, extra_body=search)).choices
        assert choice.finish_reason in ("stop", "length")

    async def schema(self, rng):
        """A new one each time, as a cache of grammars would grow."""
        fields = {
            "title": {"type": "string", "maxLength": rng.randint(5, 30)},
            "score": {"type": "integer", "minimum": 0, "maximum": rng.randint(1, 10**6)},
            "kind": {"enum": ["question", "order"]},
        }
        schema = {"type": "object", "properties": fields, "required": list(fields)}
        schema["additionalProperties"] = False
        wanted = {"type": "json_schema", "json_schema": {"name": "label", "schema": schema}}
        text = await self._stream([user(self._text(rng))], 400, response_format=wanted)
        jsonschema.validate(json.loads(text), schema)

    async def embeddings(self, rng):
        texts = [self._text(rng) for _ in range(rng.randint(1, 12))]
        reply = await self._client.embeddings.create(model=ENCODER, input=texts)
        assert [round(math.hypot(*each.embedding), 3) for each in reply.data] == [1] * len(texts)

    async def bad_request(self, rng):
        status, fault = rng.choice(BAD_BODIES)
        body = json.dumps({"model": MODEL, "messages": [user("Hi")]} | fault)
        if rng.random() < 0.1:
            status, body = 400, body[:-1]
        headers = {"content-type": "application/json"}
        reply = await self._http.post("/v1/chat/completions", content=body, headers=headers)
        assert reply.status_code == status and reply.json()["error"]["message"], reply.text

    async def disconnect(self, rng):
        """While queued, prefilling or decoding, streamed or not."""
        ask = rng.choice([self._stream, self._create])
        answer = ask([user(self._text(rng, 1200))], 1000, extra_body={"ignore_eos": True})
        with suppress(TimeoutError):
            await asyncio.wait_for(answer, 3 * rng.random() ** 3)

    def _text(self, rng, characters=300):
        return rng.choice(self._questions)["turns"][0][:characters]

    async def _create(self, messages, max_tokens, **options):
        create = self._client.chat.completions.create
        return await create(model=MODEL, messages=messages, max_tokens=max_tokens, **options)

    async def _stream(self, messages, max_tokens, **options):
        text, endings = "", 0
        async with await self._create(messages, max_tokens, stream=True, **options) as chunks:
            async for chunk in chunks:
                for choice in chunk.choices:
                    text += (choice.delta.content or "") if choice.index == 0 else ""
                    endings += choice.finish_reason is not None
        assert endings == options.get("n", 1), f"{endings} choices ended"
        return text


MIX = {
    Traffic.chat: 6,
    Traffic.repeat: 1,
    Traffic.beams: 2,
    Traffic.schema: 2,
    Traffic.embeddings: 3,
    Traffic.bad_request: 3,
    Traffic.disconnect: 3,
}


class Soak:
    """One worker of each model is never killed, since a restart would hide its growth."""

    def __init__(self, server, seconds):
        self.server, self.seconds = server, seconds
        self.sent, self.failed, self.kills = Counter(), Counter(), 0
        self.memory_mb = {name: [[], [], [], []] for name in WATCHED}  # by quarter
        self._spared = {
            server.workers()[0]["pid"]: "Worker",
            server.encoders()[0]["pid"]: "Encoder",
        }
        self._start = time.monotonic()

    @property
    def progress(self):
        return (time.monotonic() - self._start) / self.seconds

    async def run(self, traffic, clients, kills):
        await asyncio.gather(
            *(self._client(traffic, random.Random(seed)) for seed in range(clients)),
            asyncio.to_thread(self._kill_workers, kills),
            asyncio.to_thread(self._watch_memory),
        )

    def spared_are_alive(self):
        return self._spared.keys() <= {process.pid for process in self.server.process.family()}

    async def _client(self, traffic, rng):
        while self.progress < 1:
            [kind] = rng.choices(list(MIX), MIX.values())
            self.sent[kind.__name__] += 1
            try:
                await kind(traffic, rng)
            except Exception as error:
                self.failed[kind.__name__] += 1
                print(f"{self.progress:.0%}: {kind.__name__} failed: {error!r}", flush=True)
                await asyncio.sleep(1)

    def _kill_workers(self, kills):
        kinds = [self.server.workers, self.server.workers, self.server.encoders]
        while self.progress < 1:
            if self.progress * kills >= self.kills + 0.5:
                victims = [w for w in kinds[self.kills % 3]() if w["pid"] not in self._spared]
                if victims:  # or the last one's replacement is still starting
                    kill(victims[0])
                    self.kills += 1
            time.sleep(1)

    def _watch_memory(self):
        while (progress := self.progress) < 1:
            sample = Counter()
            for process in self.server.process.family():
                with suppress(psutil.NoSuchProcess):
                    if name := self._name(process):
                        memory = process.memory_info()
                        sample[name] += (memory.rss - memory.shared) / 1e6
            for name, megabytes in sample.items():
                self.memory_mb[name][int(4 * progress)].append(megabytes)
            time.sleep(max(1, self.seconds / SAMPLES))

    def _name(self, process):
        """None for the workers that come and go."""
        title = " ".join(process.cmdline())
        if title.startswith("ray::ServeReplica"):
            return "Router" if ":router" in title else self._spared.get(process.pid)
        starting = title.startswith("ray::IDLE") or "default_worker.py" in title
        return None if starting and "raylet" not in process.name() else "Ray and the command"


def held_when_idle(server):
    """Requests and blocks that are still held a while after the last client has gone."""

    def held():
        names = ("requests_running", "requests_waiting", "kv_blocks_used")
        return [int(server.metric(name)) for name in names]

    with suppress(AssertionError):
        wait_for(lambda: not any(held()), 20)
    running, waiting, blocks = held()
    return running + waiting, blocks


def report(soak):
    """Print the results, and return whether they pass."""
    server = soak.server
    requests, blocks = held_when_idle(server)
    rows = [[kind, sent, soak.failed[kind]] for kind, sent in sorted(soak.sent.items())]
    print_table(["Client", "Runs", "Failed"], rows)

    counters = ("failovers", "generation_tokens", "preemptions", "kv_evictions")
    header = [
        "Kills",
        "Moved",
        "Tokens",
        "Preemptions",
        "Evictions",
        "Requests left",
        "Blocks left",
    ]
    counts = [int(server.metric(f"{name}_total")) for name in counters]
    print_table(header, [[soak.kills, *counts, requests, blocks]])

    medians = {name: list(map(statistics.median, mb)) for name, mb in soak.memory_mb.items()}
    growth = {name: quarters[3] / quarters[1] - 1 for name, quarters in medians.items()}
    rows = [[name, *map(round, mb), f"{growth[name]:+.1%}"] for name, mb in medians.items()]
    print_table(["Private MB", "Warm-up", "2nd quarter", "3rd", "4th", "Growth"], rows)

    faults = {
        "requests failed": soak.failed,
        "requests or blocks leaked": requests or blocks,
        "a worker that was not killed died": not soak.spared_are_alive(),
        f"memory grew by over {MAX_GROWTH:.0%}": max(growth.values()) > MAX_GROWTH,
    }
    found = [fault for fault, happened in faults.items() if happened]
    print(f"FAILED: {'; '.join(found)}" if found else "Passed.")
    return not found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", help="A Spec-Bench file.")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--clients", type=int, default=24, help="At once.")
    parser.add_argument("--kills", type=int, default=15, help="Every third is an encoder's.")
    parser.add_argument("--log", type=Path, help="Where to keep the server's output.")
    arguments = parser.parse_args()

    settings = {
        "models": [{"model": MODEL, "workers": 2, "kv_cache_gb": KV_CACHE_GB}],
        "encoders": [{"model": ENCODER, "workers": 2}],
    }
    with Server(settings) as server:
        print(f"To watch: prefixserve top --url {server.url}", flush=True)
        traffic = Traffic(server, spec_bench(arguments.questions))
        soak = Soak(server, 60 * arguments.minutes)
        try:
            asyncio.run(soak.run(traffic, arguments.clients, arguments.kills))
            sys.exit(not report(soak))
        finally:
            if arguments.log:
                arguments.log.write_text(server.process.output())


if __name__ == "__main__":
    main()

"""Streams on all three protocols under worker kills, each compared with an undisturbed run.

The same server first loses a worker as it starts, and at last its routers.
"""

import argparse
import asyncio
import json
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

import anthropic
import httpx
import openai
import psutil

sys.path.insert(0, str(Path(__file__).parents[2]))
from support.checkpoints import save_tiny_model
from support.cluster import Server, kill, wait_for

MODEL, OTHER = "tiny", "other"
SCHEMA = {"type": "array", "items": {"type": "integer"}, "minItems": 2000}
CHAT_KINDS = [
    {"temperature": 1, "top_p": 0.9, "frequency_penalty": 0.5},
    {"temperature": 0.8, "stop": ["e t never", "the"], "logprobs": True},
    {"temperature": 0.8, "n": 2},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}},
    {"extra_body": {"use_beam_search": True, "beam_width": 2}},
    {"temperature": 0},
]
PER_WAVE = 3  # streams of each protocol
ERRORS = openai.APIError, anthropic.APIError, httpx.HTTPError


class Protocols:
    """Each gives a stream's content, ending and usage. Only chat has seeds; the rest are greedy."""

    def __init__(self, server, max_tokens):
        self._openai, self._max_tokens = server.async_client(), max_tokens
        options = {"base_url": server.url, "api_key": "none", "max_retries": 0, "timeout": 120}
        self._anthropic = anthropic.AsyncAnthropic(**options)

    async def chat(self, number, begun):
        choices = {}
        async for chunk in await self._openai.chat.completions.create(
            model=MODEL,
            messages=_conversation(number),
            max_tokens=self._max_tokens,
            seed=number,
            stream=True,
            stream_options={"include_usage": True},
            **CHAT_KINDS[number],
        ):
            for choice in chunk.choices:
                text, logprobs, _ = choices.get(choice.index, ("", [], None))
                logprobs += [t.logprob for t in choice.logprobs.content] if choice.logprobs else []
                text += choice.delta.content or ""
                choices[choice.index] = text, logprobs, choice.finish_reason
                if text:
                    begun.set()
        return choices, chunk.usage.prompt_tokens, chunk.usage.completion_tokens

    async def responses(self, number, begun):
        text = ""
        async for event in await self._openai.responses.create(
            model=MODEL,
            input=_conversation(number),
            max_output_tokens=self._max_tokens,
            temperature=0,
            stream=True,
        ):
            if event.type == "response.output_text.delta":
                text += event.delta
                begun.set()
        if event.type not in ("response.completed", "response.incomplete"):
            raise httpx.HTTPError(f"the stream ended with {event}")
        whole, usage = event.response, event.response.usage
        return (text, whole.output_text, whole.status), usage.input_tokens, usage.output_tokens

    async def messages(self, number, begun):
        async with self._anthropic.messages.stream(
            model=MODEL,
            messages=_conversation(number),
            max_tokens=self._max_tokens,
            extra_body={"temperature": 0},
        ) as stream:
            async for _ in stream.text_stream:
                begun.set()
            whole = await stream.get_final_message()
        usage, content = whole.usage, [block.text for block in whole.content]
        prompt_tokens = usage.input_tokens + (usage.cache_read_input_tokens or 0)
        return (content, whole.stop_reason), prompt_tokens, usage.output_tokens


def _conversation(number):
    return [{"role": "user", "content": f"Tell me about {number}, " * 8}]


async def wave(protocols, numbers, victims=()):
    """The victims die once each protocol has streamed some text. A lost stream gives None."""
    begun = {name: asyncio.Event() for name in ("chat", "responses", "messages")}

    async def answer(name, number):
        try:
            return await getattr(protocols, name)(number, begun[name])
        except ERRORS as error:
            print(f"A stream of {name} was lost: {error}", file=sys.stderr)
            return None
        finally:
            begun[name].set()

    streams = [(name, number) for number in numbers for name in begun]
    answers = asyncio.gather(*(answer(*stream) for stream in streams))
    for event in begun.values():
        await event.wait()
    for worker in victims:
        kill(worker)
    return dict(zip(streams, await answers, strict=True))


async def kill_workers(server, arguments, report):
    """Each wave kills all the workers but one, and every fifth kills them all."""
    protocols, counts = Protocols(server, arguments.max_tokens), Counter()
    expected = await wave(protocols, range(len(CHAT_KINDS)))
    assert all(expected.values()), "a stream failed with no fault"
    tokens, numbers = sum(each[2] for each in expected.values()), cycle(range(len(CHAT_KINDS)))
    deadline, dead = time.monotonic() + arguments.seconds, set()

    def replaced():
        workers = [each for each in server.workers(MODEL) if each["id"] not in dead]
        time.sleep(0.2)
        return len(workers) == arguments.workers and workers

    while counts["kills"] < arguments.kills and time.monotonic() < deadline:
        counts["waves"] += 1
        workers = await asyncio.to_thread(wait_for, replaced)
        victims = workers[bool(counts["waves"] % 5) :][: arguments.kills - counts["kills"]]
        dead.update(each["id"] for each in victims)
        found = await wave(protocols, list(islice(numbers, PER_WAVE)), victims)
        counts.update(kills=len(victims), streams=len(found), lost=[*found.values()].count(None))
        counts["altered"] += sum(a is not None and a != expected[k] for k, a in found.items())
        tokens += sum(each[2] for each in found.values() if each)
        report(counts | _moved(server))
    with suppress(AssertionError):  # a page leaves out a router that answers late
        wait_for(lambda: server.metric("generation_tokens_total", model=MODEL) == tokens, 10)
    miscounted = server.metric("generation_tokens_total", model=MODEL) - tokens
    report({"lost": counts["lost"], "altered": counts["altered"], "miscounted": int(miscounted)})
    await asyncio.to_thread(wait_for, replaced)


def _moved(server):
    """By the request log."""
    lines = [line for line in server.process.output().splitlines() if '"failovers"' in line]
    entries = [json.loads(line[line.index("{") :]) for line in lines]
    return Counter(f"moved on {each['route']}" for each in entries if each["failovers"])


def kill_a_starting_worker():
    def starting():
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                title = "".join(process.cmdline()[:1])
                if f"worker-0-{MODEL}" in title and "initialize" in title:
                    return process
        time.sleep(0.2)
        return None

    wait_for(starting, 200).kill()


def status_of(server, model):
    """On a new connection."""
    try:
        body = {"model": model, "prompt": "Hello", "max_tokens": 1}
        return server.http.post("/v1/completions", json=body).status_code
    except httpx.TransportError as error:
        return type(error).__name__


def kill_one_router(server):
    """How new connections fare from its death until its successor has served."""
    victim, statuses = server.routers()[0], Counter()
    victim.kill()
    wait_for(lambda: not victim.is_running())  # a zombie's other threads may still hold the port
    while server.routers_on_the_page() < 2:
        statuses.update(str(status_of(server, MODEL)) for _ in range(5))
        time.sleep(0.1)
    return statuses


def restart_routers_without_a_model(server, weights):
    """Its worker dies, and no successor can start until the weights are back."""
    hidden = weights.rename(weights.parent.parent / "hidden")
    kill(server.workers(OTHER)[0], signal.SIGKILL)
    server.restart_routers()
    found = {"ready model": status_of(server, MODEL), "other's workers": len(server.workers(OTHER))}
    hidden.rename(weights)
    return found | {"other, once it can start": status_of(server, OTHER)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--workers", type=int, default=6)
    parser.add_argument("--max-tokens", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=3600, help="Kill for no longer.")
    parser.add_argument("--json", type=Path)
    arguments, results = parser.parse_args(), {}

    def report(found):
        results.update(found)
        print(time.strftime("%X"), json.dumps(found), flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=1) + "\n")

    with tempfile.TemporaryDirectory() as folder:
        sizes, small = {MODEL: arguments.workers, OTHER: 1}, {"kv_cache_gb": 0.02, "threads": 1}
        models = [
            {"model": save_tiny_model(Path(folder, name)), "served_model_name": name, "workers": n}
            | small
            for name, n in sizes.items()
        ]
        settings = {"models": models, "routers": 2, "failover": {"worker_wait_s": 120}}
        (killer := threading.Thread(target=kill_a_starting_worker, daemon=True)).start()
        with Server(settings) as server:
            report({"started after a failed start": not killer.is_alive()})
            asyncio.run(kill_workers(server, arguments, report))
            report({"with one router killed": kill_one_router(server)})
            weights = Path(folder, OTHER, "model.safetensors")
            report({"with both restarted": restart_routers_without_a_model(server, weights)})
    wrong = results["lost"], results["altered"], results["miscounted"]
    routers = [*results["with one router killed"]], [*results["with both restarted"].values()]
    sys.exit(any(wrong) or routers != (["200"], [200, 0, 200]))


if __name__ == "__main__":
    main()

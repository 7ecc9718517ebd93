"""One worker over HTTP against llama-server and vLLM, on Spec-Bench and on multi-turn chats."""

import argparse
import json
import re
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection
from itertools import cycle
from pathlib import Path
from urllib.parse import urlsplit

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.llama_cpp import (
    FLASH_ATTENTION,
    KV_LAYOUTS,
    LlamaCpp,
    best_options,
    model_files,
)
from bench.common.measure import interleave, spec_bench
from bench.common.peer_results import add_arguments, report
from bench.common.peers import in_turn
from bench.common.vllm_peer import add_vllm_arguments, vllm_server
from support.cluster import Server

SLOT_TOKENS = 2560
SPECULATION = [
    "--spec-type none",
    "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 3",
    "--spec-type ngram-simple --spec-ngram-simple-size-n 4 --spec-ngram-simple-size-m 7",
    "--spec-type ngram-simple --spec-ngram-simple-size-n 6 --spec-ngram-simple-size-m 15",
    "--spec-type ngram-mod --spec-ngram-mod-n-match 4 --spec-ngram-mod-n-min 1 "
    "--spec-ngram-mod-n-max 7",
    "--spec-type ngram-cache",
    "--spec-default",
]


@dataclass(frozen=True)
class Chat:
    system: str | None
    turns: list[str]


@dataclass(frozen=True)
class Work:
    name: str
    chats: list[Chat]
    streams: int
    max_tokens: int


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: int


def workloads(path, questions, batch_questions):
    def first_turns(count):
        return [Chat(None, question["turns"][:1]) for question in spec_bench(path, count)]

    # Each chat has a system prompt of its own, so no reuse across chats favours either side.
    everything = spec_bench(path)
    documents = [question["turns"][0] for question in everything if question["category"] == "rag"]
    dialogues = [question["turns"] for question in everything if len(question["turns"]) > 1]
    chats = [
        Chat(documents[2 * i], [*dialogues[2 * i], "Now sum that up in one sentence."])
        for i in range(16)
    ]
    return {
        "single": Work("HTTP, 1 stream", first_turns(questions), 1, 128),
        "batch": Work("HTTP, 16 streams", first_turns(batch_questions), 16, 128),
        "chats": Work("HTTP, 16 chats of 3 turns", chats, 16, 48),
    }


def ask(url, body):
    """Stream one answer. The client is minimal, since it shares the cores with the servers."""
    text = ""
    tokens = 0
    body = body | {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    with closing(HTTPConnection(urlsplit(url).netloc, timeout=600)) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
        response = connection.getresponse()
        assert response.status == 200, response.read()
        for event in (json.loads(line[5:]) for line in response if line.startswith(b"data: {")):
            assert "error" not in event, event
            tokens = (event.get("usage") or {}).get("completion_tokens", tokens)
            text += "".join(choice["delta"].get("content") or "" for choice in event["choices"])
    return Reply(text, tokens)


def drive(url, work, fields):
    """Return the output tokens a second."""

    def converse(chat):
        messages = [{"role": "system", "content": chat.system}] if chat.system else []
        for turn in chat.turns:
            messages.append({"role": "user", "content": turn})
            reply = ask(url, fields | {"messages": messages, "max_tokens": work.max_tokens})
            messages.append({"role": "assistant", "content": reply.text})
            yield reply

    ask(url, fields | {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4})
    start = time.perf_counter()
    with ThreadPoolExecutor(work.streams) as streams:
        replies = [r for chat in streams.map(list, map(converse, work.chats)) for r in chat]
    return sum(reply.tokens for reply in replies) / (time.perf_counter() - start)


def drive_cold(url, model, work):
    return drive(url, work, {"model": model, "cache_salt": uuid.uuid4().hex})


def llama_driver(args, work, options):
    """Return a function that runs `work` on a new llama-server, and that server's options."""
    peer = LlamaCpp(args.llama, args.threads)

    def drive_new(options):
        with peer.serve(f"-np {work.streams} -c {work.streams * SLOT_TOKENS} {options}") as url:
            return drive(url, work, {})

    layouts = [KV_LAYOUTS[::-1]] if work.streams > 1 else []
    choices = [model_files(args.gguf), FLASH_ATTENTION, *layouts, SPECULATION]
    options = options or best_options(drive_new, choices)
    return partial(drive_new, options), re.sub(r"\S*/", "", options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("spec_bench", help="Spec-Bench's questions, as JSON lines")
    parser.add_argument("--questions", type=int, default=12, help="for one stream, evenly spaced")
    parser.add_argument("--batch-questions", type=int, default=32, help="for 16 streams")
    parser.add_argument("--work", nargs="+", choices=["single", "batch", "chats"])
    parser.add_argument("--llama", help="the folder of llama-server")
    parser.add_argument("--gguf", nargs="+", help="the same weights, for llama-server")
    parser.add_argument(
        "--llama-options", action="append", help="in place of a search; once, or for each work"
    )
    add_vllm_arguments(parser)
    add_arguments(parser)
    args = parser.parse_args()
    if not (args.vllm_python or (args.llama and (args.gguf or args.llama_options))):
        parser.error("give --vllm-python, or --llama and --gguf")

    named = workloads(args.spec_bench, args.questions, args.batch_questions)
    worker = {"model": args.model, "workers": 1, "threads": args.threads, "device": "cpu"}
    starts = {"prefixserve": Server({"models": [worker]})}
    if args.vllm_python:
        starts = {"vLLM": vllm_server(args, "--max-model-len", str(SLOT_TOKENS))} | starts
    with ExitStack() as stack:
        sides = {}
        for side, start in starts.items():
            server = stack.enter_context(start)
            sides[side] = in_turn(server.process, partial(drive_cold, server.url, args.model))
        for name, options in zip(args.work or named, cycle(args.llama_options or [None])):
            arms, settings = {side: partial(run, named[name]) for side, run in sides.items()}, {}
            if args.llama:
                arms["llama.cpp"], settings["llama.cpp"] = llama_driver(args, named[name], options)
            report(args, named[name].name, interleave(arms, args.rounds), settings)


if __name__ == "__main__":
    main()

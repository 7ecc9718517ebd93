"""One worker over HTTP against llama-server, on Spec-Bench and on multi-turn chats."""

import argparse
import json
import statistics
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
    add_arguments,
    best_options,
    model_files,
)
from bench.common.measure import Figure, interleave, print_table, spec_bench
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
    first_token_s: float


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
        "single": Work("Spec-Bench, 1 stream", first_turns(questions), 1, 128),
        "batch": Work("Spec-Bench, 16 streams", first_turns(batch_questions), 16, 128),
        "chats": Work("16 chats of 3 turns", chats, 16, 48),
    }


def ask(url, body):
    """Stream one answer. The client is minimal, since it shares the cores with the servers."""
    text = ""
    tokens = 0
    first_token_s = None
    start = time.perf_counter()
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
            if text and first_token_s is None:
                first_token_s = time.perf_counter() - start
    return Reply(text, tokens, first_token_s or time.perf_counter() - start)


def drive(url, work, fields):
    """Return the output tokens a second, and the 90th percentile of the time to first token."""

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
    rate = sum(reply.tokens for reply in replies) / (time.perf_counter() - start)
    return rate, statistics.quantiles([reply.first_token_s for reply in replies], n=10)[-1]


def drive_ours(args, works):
    """Run each workload on our server, then stop it: even idle, Ray slows the peer's threads."""
    with ExitStack() as stack:
        worker = {"model": args.model, "workers": 1, "threads": args.threads, "device": "cpu"}
        url = args.url or stack.enter_context(Server({"models": [worker]})).url
        return [
            drive(url, work, {"model": args.model, "cache_salt": uuid.uuid4().hex})
            for work in works
        ]


def peer_driver(args, work, options):
    """Return a function that runs `work` on llama-server, by default with its best options."""
    if args.peer.startswith("http://"):
        return partial(drive, args.peer, work, {"model": args.model})
    peer = LlamaCpp(args.peer, args.threads)

    def drive_new(options):
        with peer.serve(f"-np {work.streams} -c {work.streams * SLOT_TOKENS} {options}") as url:
            return drive(url, work, {})

    layouts = [KV_LAYOUTS[::-1]] if work.streams > 1 else []
    choices = [model_files(args.gguf), FLASH_ATTENTION, *layouts, SPECULATION]
    options = options or best_options(lambda tried: drive_new(tried)[0], choices)
    print(f"{work.name}: llama-server {options}", flush=True)
    return partial(drive_new, options)


def row(work, ours, theirs):
    rate, wait = map(Figure, zip(*ours, strict=True))
    peer_rate, peer_wait = map(Figure, zip(*theirs, strict=True))
    return [work.name, rate, peer_rate, rate / peer_rate, wait, peer_wait]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", help="the folder of llama-server, or the URL of one")
    parser.add_argument("spec_bench", help="Spec-Bench's questions, as JSON lines")
    add_arguments(parser)
    parser.add_argument("--url", help="of prefixserve; by default one is started")
    parser.add_argument("--questions", type=int, default=12, help="for one stream, evenly spaced")
    parser.add_argument("--batch-questions", type=int, default=32, help="for 16 streams")
    parser.add_argument("--work", nargs="+", choices=["single", "batch", "chats"])
    parser.add_argument(
        "--peer-options", action="append", help="in place of a search; once, or for each work"
    )
    args = parser.parse_args()
    if not (args.gguf or args.peer_options or args.peer.startswith("http://")):
        parser.error("--gguf is required to start llama-server")

    named = workloads(args.spec_bench, args.questions, args.batch_questions)
    works = [named[name] for name in args.work or named]
    peers = list(map(partial(peer_driver, args), works, cycle(args.peer_options or [None])))
    arms = {"ours": partial(drive_ours, args, works), "peer": lambda: [peer() for peer in peers]}
    by_work = (zip(*side.samples, strict=True) for side in interleave(arms, args.rounds).values())
    rows = list(map(row, works, *by_work))
    header = ["Output tokens/s", "prefixserve", "llama-server", "Ratio"]
    header += ["p90 first token, s", "llama-server's"]
    print_table(header, rows)


if __name__ == "__main__":
    main()

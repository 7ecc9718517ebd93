"""The first token for a new image and for a follow-up, against llama-server on the same files."""

import argparse
import json
import os
import shlex
import sys
import time
from pathlib import Path

import httpx

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.llama_cpp import LlamaCpp
from bench.common.measure import Figure, print_table
from support.images import encoded, shapes, turn
from support.local import local_server

COLOURS = ["red", "green", "orange", "purple", "black"]  # each round has a new image


def ask(url, messages):
    """Return the seconds to the first token, the answer, and the prompt's number of tokens."""
    body = {"model": "tiny", "messages": messages, "max_tokens": 8, "temperature": 0}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    started, first_s, text, tokens = time.perf_counter(), None, "", 0
    with (
        httpx.Client(base_url=url, timeout=600, trust_env=False) as client,
        client.stream("POST", "/v1/chat/completions", json=body) as reply,
    ):
        reply.raise_for_status()
        for line in reply.iter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line.removeprefix("data: "))
                tokens = (chunk.get("usage") or {}).get("prompt_tokens", tokens)
                text += "".join(each["delta"].get("content") or "" for each in chunk["choices"])
                if text and first_s is None:
                    first_s = time.perf_counter() - started
    return first_s, text, tokens


def measure(url, size, rounds):
    """Return the times of first questions and of follow-ups, and the first prompt's tokens."""
    ask(url, [turn("Hello")])
    times = []
    for colour in COLOURS[:rounds]:
        opening = turn(encoded(shapes(size, colour), "JPEG"), "Describe this picture.")
        first_s, answer, tokens = ask(url, [opening])
        later = [opening, turn(answer.strip(), role="assistant"), turn("What is behind it?")]
        times.append((first_s, ask(url, later)[0]))
    return *map(Figure, zip(*times, strict=True)), tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", help="the folder of llama-server")
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument("mmproj", help="its projector, in the same folder")
    parser.add_argument("--size", type=int, nargs=2, default=(640, 480), help="width and height")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer-options", default="", help="such as '-fa off'")
    args = parser.parse_args()
    threads, size = len(os.sched_getaffinity(0)), tuple(args.size)
    with local_server(args.model, threads=threads, kv_cache_gb=0.25) as server:
        ours = measure(str(server.http.base_url), size, args.rounds)
    files = shlex.join(["-m", args.model, "--mmproj", args.mmproj])
    with LlamaCpp(args.peer, threads).serve(f"{files} -np 1 {args.peer_options}") as url:
        theirs = measure(url, size, args.rounds)
    rows = [
        [name, tokens, f"{first:.2f}", f"{follow_up:.3f}", first / follow_up]
        for name, (first, follow_up, tokens) in {
            "prefixserve": ours,
            "llama-server": theirs,
        }.items()
    ]
    print_table(["Server", "Prompt tokens", "First, s", "Follow-up, s", "Sooner"], rows)


if __name__ == "__main__":
    main()

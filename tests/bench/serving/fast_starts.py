"""What the start cache and the fork server give. `start_up.py` times `prefixserve serve` itself.

python tests/bench/serving/fast_starts.py llm MODEL --commit COMMIT
python tests/bench/serving/fast_starts.py wake MODEL.gguf --llama-cpp FOLDER
python tests/bench/serving/fast_starts.py memory MODEL
python tests/bench/serving/fast_starts.py decode MODEL --folders ~/.cache/prefixserve /dev/shm/x
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest import mock

import httpx
import psutil

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.measure import interleave, print_table
from bench.release import releases
from support.cluster import Process, Server, free_port, wait_for

CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
FIRST_TOKEN = """
import sys
from prefixserve import LLM, SamplingParams
LLM(sys.argv[1]).generate("Hello", SamplingParams(max_tokens=1), use_tqdm=False)
print("token", flush=True)
"""
DECODED_TOKENS = 24
# By default llama-server zeroes a whole context's KV cache, and repacks the weights for speed.
PEER_OPTIONS = ["", "-c 512 --no-warmup --no-repack -fit off"]


def llm(args):
    """From a new Python process to its first token. Run it once before, to fill the caches."""

    def seconds(environment):
        command, began = [sys.executable, "-c", FIRST_TOKEN, args.model], time.monotonic()
        options = {"env": os.environ | environment, "cwd": "/", "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as process:
            assert process.stdout.readline() == b"token\n"
            return time.monotonic() - began

    with tempfile.TemporaryDirectory() as folder:
        tree = releases.compile_package(releases.export(args.commit, folder))
        released = releases.environment(tree)
        arms = {"ours": partial(seconds, {}), "release": partial(seconds, released)}
        print_table(["LLM", "First token, s"], list(interleave(arms, args.rounds).items()))


def wake(args):
    """From a request for a sleeping model to its first token, beside llama-server's start."""

    def ours():
        wait_for(lambda: '"sleeping"' in server.http.get("/models").text)
        time.sleep(random.uniform(0, 1))  # A request comes at any point of Serve's loop.
        began = time.monotonic()
        server.http.post("/v1/chat/completions", json=CHAT).raise_for_status()
        seconds = time.monotonic() - began
        wait_for(lambda: '"sleeping"' in server.http.get("/models").text)  # spares the peer
        return seconds

    def peer(options):
        """Nothing but the peer is timed: it starts last, and is asked as soon as it is ready."""
        port = free_port()
        command = [Path(args.llama_cpp, "llama-server"), "-m", args.model, "--port", str(port)]
        began = time.monotonic()
        process = Process([*command, "--host", "127.0.0.1", *options.split()], os.devnull)
        try:
            while not _answers(server.http, f"http://127.0.0.1:{port}/v1/chat/completions"):
                assert process.popen.poll() is None, "llama-server exited"
                time.sleep(0.01)
            return time.monotonic() - began
        finally:
            process.kill()

    arms = {"ours": ours}
    for options in PEER_OPTIONS if args.llama_cpp else ():
        arms[f"llama-server {options}".strip()] = partial(peer, f"-t {os.cpu_count()} {options}")
    with Server(arguments=[args.model, "on_demand=true", "idle_s=0.5", "encoders=[]"]) as server:
        figures = interleave(arms, args.rounds, warm_up=True)
    print_table(["Server", "First token, s"], list(figures.items()))


def _answers(http, url):
    with suppress(httpx.TransportError):
        return http.post(url, json=CHAT).is_success


def memory(args):
    """Two workers' memory. A proportional set size counts half of each page that both map."""
    with Server(arguments=[args.model, "workers=2", "encoders=[]"]) as server:
        rows = []
        for worker in server.wait_for_workers(None, 2):
            maps = psutil.Process(worker["pid"]).memory_maps()
            weights = [each for each in maps if "/starts-v" in each.path]
            sizes = [
                sum(getattr(each, field) for each in chosen) >> 20
                for chosen, field in ((weights, "rss"), (weights, "pss"), (maps, "pss"))
            ]
            rows.append([str(worker["pid"]), *sizes])
    print_table(["Worker", "Weights mapped, MiB", "Its share of them", "Its share of all"], rows)


def decode(args):
    """Decoding one sequence, with the weights in private memory and in each cache folder."""
    from prefixserve import LLM, SamplingParams

    params = SamplingParams(max_tokens=DECODED_TOKENS, ignore_eos=True, temperature=0, logprobs=2)
    answers = set()

    def tokens_per_s(model):
        began = time.perf_counter()
        [output] = model.generate("Hello", params, use_tqdm=False)
        answers.add(repr(output.outputs))
        return DECODED_TOKENS / (time.perf_counter() - began)

    environments = {"no cache": {"PREFIXSERVE_START_CACHE_GB": "0"}}
    environments |= {folder: {"PREFIXSERVE_START_CACHE": folder} for folder in args.folders}
    arms = {}
    for name, environment in environments.items():
        with mock.patch.dict(os.environ, environment):
            arms[name] = partial(tokens_per_s, LLM(args.model, speculation={"drafter": "none"}))
    figures = interleave(arms, args.rounds, warm_up=True)
    assert len(answers) == 1, "the answers differ"
    rows = [[name, figure, figure / figures["no cache"]] for name, figure in figures.items()]
    print_table(["Weights", "Tokens/s", "Ratio"], rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (llm, wake, memory, decode)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("model")
    parser.add_argument("--commit", help="the release to compare `llm` with")
    parser.add_argument("--llama-cpp", help="the folder of llama-server")
    parser.add_argument("--folders", nargs="+", default=["~/.cache/prefixserve"])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    releases.compile_package()
    parts[args.part](args)

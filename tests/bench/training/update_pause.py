"""A weight update on a real server: its pause, and whether it equals a fresh start, bit for bit.

The server has two routers. Its worker is killed at the end, and the next one must have the update.
The server is then stopped, and must leave no copy of the weights.
"""

import argparse
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from threading import Event

import psutil
from safetensors.torch import load_file, save_file

sys.path.insert(0, str(Path(__file__).parents[2]))

from bench.common.measure import Figure, print_table, seconds
from prefixserve import LLM, SamplingParams
from prefixserve.workers.models.checkpoint import Checkpoint
from support.cluster import Server, kill, wait_for

ROUNDS = 5
PROMPT = list(range(100, 140))
PARAMS = {"max_tokens": 8, "seed": 1, "logprobs": 0, "ignore_eos": True}


def save_trained(model, folder):
    """Save a copy of the model in which every matrix has changed, and return its weight files."""
    checkpoint = Checkpoint.open(model)
    shutil.copytree(checkpoint.folder, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    for file in checkpoint.weight_files:
        tensors = {name: tensor * 1.01 for name, tensor in load_file(file).items()}
        save_file(tensors, folder / file.name)
    return [folder / file.name for file in checkpoint.weight_files]


def rollout(server, **params):
    body = {"token_ids": PROMPT, "sampling_params": PARAMS | params}
    [choice] = server.http.post("/inference/v1/generate", json=body).json()["choices"]
    return [(entry["token_id"], entry["logprob"]) for entry in choice["logprobs"]["content"]]


def longest_gap(server, work):
    """Return how long `work` takes, and the longest time between one-token answers meanwhile."""
    answered_at = []
    done = Event()

    def ask():
        while not done.is_set():
            rollout(server, max_tokens=1)
            answered_at.append(time.perf_counter())

    with ThreadPoolExecutor() as threads:
        asking = threads.submit(ask)
        time.sleep(0.5)
        work_s = seconds(work)
        time.sleep(1)
        done.set()
        asking.result()
    return work_s, max(later - earlier for earlier, later in pairwise(answered_at))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    model = parser.parse_args().model
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "trained")
        files = save_trained(model, folder)
        with LLM(folder, kv_cache_gb=0.1) as llm:
            [output] = llm.generate([PROMPT], SamplingParams(**PARAMS), use_tqdm=False)
        answer = output.outputs[0]
        entries = zip(answer.token_ids, answer.logprobs, strict=True)
        expected = [(token, entry[token].logprob) for token, entry in entries]

        copies = Path(scratch, "copies")
        entry = {"model": model, "kv_cache_gb": 0.1, "weight_updates": {"folder": str(copies)}}
        with Server({"models": [entry], "routers": 2}) as server:

            def post(path, **body):
                server.http.post(path, json=body or None).raise_for_status()

            def read_files():
                for file in files:
                    file.read_bytes()

            def update():
                post("/update_weights", weight_dir=str(folder))

            def paused_update():
                post("/pause")
                update()
                post("/resume")

            assert rollout(server) != expected
            read_s = Figure(tuple(seconds(read_files) for _ in range(ROUNDS)))
            update_s, gap_s = longest_gap(server, update)
            [worker] = server.workers()
            before = psutil.Process(worker["pid"]).cpu_times()
            paused_s = Figure(tuple(seconds(paused_update) for _ in range(ROUNDS)))
            after = psutil.Process(worker["pid"]).cpu_times()
            assert all(rollout(server) == expected for _ in range(4))
            shutil.rmtree(folder)
            kill(worker)
            wait_for(lambda: [each for each in server.workers() if each["id"] != worker["id"]])
            assert rollout(server) == expected
            server.process.popen.terminate()
            assert server.process.popen.wait(60) == 0
            assert not list(copies.rglob("*.safetensors"))
    rows = {
        "Reading the files": read_s,
        "/update_weights, while serving": update_s,
        "The longest gap between answers meanwhile": gap_s,
        "/pause, /update_weights and /resume": paused_s,
        "Of each, the worker's CPU time in its own code": (after.user - before.user) / ROUNDS,
        "And in the kernel, mostly for new pages": (after.system - before.system) / ROUNDS,
    }
    figures = [(name, x if isinstance(x, Figure) else Figure((x,))) for name, x in rows.items()]
    print_table(["", "Seconds"], figures)


if __name__ == "__main__":
    main()

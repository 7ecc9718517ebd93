"""Workers of two ranks on a local cluster of one-CPU nodes, so that each worker spans two.

It streams through a rank's death, a rank's hang and the loss of a node, and checks that every
answer is that of one rank and that no process of a lost worker is left.

    python tests/bench/faults/parallel_nodes.py [--stages]
"""

import argparse
import signal
import sys
import tempfile
import time
from pathlib import Path

import psutil

from prefixserve import LLM, SamplingParams
from prefixserve.deploy.cli.config import application, load

sys.path.insert(0, str(Path(__file__).parents[2]))
from support.checkpoints import save_tiny_model
from support.cluster import START_TIMEOUT_S, Endpoint, free_port, wait_for
from support.nodes import Nodes
from support.ranks import is_gone

TOKENS = 300
SETTINGS = (
    "served_model_name=tiny workers=1 cpus_per_worker=1 kv_cache_gb=0.05 "
    "max_step_tokens=32 speculation.drafter=none encoders=[] failover.stall_timeout_s=8 "
    "failover.worker_wait_s=200"
)


def titled(title):
    found = psutil.Process().children(recursive=True)
    return [p for p in found if not is_gone(p) and title in "".join(p.cmdline()[:1])]


def node_of(process):
    return next(parent.pid for parent in process.parents() if parent.name() == "raylet")


def stream_through(endpoint, fault):
    """The text of a stream that `fault` interrupts, and the ranks that began it."""
    [worker] = wait_for(endpoint.workers, START_TIMEOUT_S)
    ranks = [psutil.Process(worker["pid"]), *titled("ray::Rank")]
    assert len(ranks) == len({*map(node_of, ranks)}) == 2
    chunks = endpoint.client.completions.create(
        model="tiny", prompt="Hello", max_tokens=TOKENS, seed=0, stream=True, timeout=300,
        extra_body={"ignore_eos": True},
    )  # fmt: skip
    text = next(chunks).choices[0].text
    fault(ranks[1])
    return text + "".join(chunk.choices[0].text for chunk in chunks), ranks


def main(folder, parallelism):
    model, endpoint = save_tiny_model(folder), Endpoint(free_port())
    with LLM(model, kv_cache_gb=0.05, threads=1, max_step_tokens=32) as llm:
        params = SamplingParams(max_tokens=TOKENS, seed=0, ignore_eos=True)
        expected = llm.generate("Hello", params, use_tqdm=False)[0].outputs[0].text
    config, _ = load(None, model, [*SETTINGS.split(), parallelism, f"port={endpoint.port}"])
    config["proxy_location"] = "HeadOnly"
    application(config)["runtime_env"] = {"env_vars": {"HOME": str(Path.home())}}

    with Nodes() as nodes:
        nodes.add()
        nodes.serve_run(config)
        wait_for(endpoint.is_ready, START_TIMEOUT_S)
        faults = {
            "a rank killed": psutil.Process.kill,
            "a rank hung": lambda rank: rank.send_signal(signal.SIGSTOP),
            "a node lost": lambda rank: (rank.suspend(), nodes.remove(), nodes.add()),
        }
        for moves, (name, fault) in enumerate(faults.items(), 1):
            started = time.monotonic()
            text, ranks = stream_through(endpoint, fault)
            assert text == expected and endpoint.metric("failovers_total") == moves
            wait_for(lambda ranks=ranks: all(map(is_gone, ranks)))
            seconds = time.monotonic() - started
            print(f"{name}: the same text after {seconds:.0f} s, and no process left")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", action="store_true", help="make the ranks pipeline stages")
    kind = "pipeline" if parser.parse_args().stages else "tensor"
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary, f"{kind}_parallel_size=2")

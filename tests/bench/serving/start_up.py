"""From `prefixserve serve MODEL` to its first token, and the memory then, beside a release's.

python tests/bench/serving/start_up.py COMMIT
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.measure import Figure, print_table
from bench.release import releases

PORT = 8391
MAIN = "from prefixserve.deploy.cli import main; main()"


def start(arguments, environment, verbose):
    """Memory is the sum of the processes' proportional set sizes, so shared pages count once."""
    command = [sys.executable, "-c", MAIN, "serve", *arguments, "--port", str(PORT)]
    output, began = None if verbose else subprocess.DEVNULL, time.monotonic()
    options = {"env": os.environ | environment, "stdout": output, "stderr": output, "cwd": "/"}
    with subprocess.Popen(command, **options) as server, httpx.Client(trust_env=False) as http:
        try:
            while not _answers(http):
                assert server.poll() is None, "the server exited"
                time.sleep(0.05)
            seconds = time.monotonic() - began
            family = [psutil.Process(server.pid), *psutil.Process(server.pid).children(True)]
            sizes = {}
            for process in family:
                with suppress(psutil.Error):
                    sizes[process] = process.memory_full_info().pss / 2**20
                    if verbose:
                        print(f"{sizes[process]:6.0f} MiB {' '.join(process.cmdline())[:150]}")
            return {"seconds": seconds, "mib": sum(sizes.values())}
        finally:
            server.send_signal(signal.SIGTERM)


def _answers(http):
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
    with suppress(httpx.TransportError):
        return http.post(f"http://127.0.0.1:{PORT}/v1/chat/completions", json=body).is_success


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=3, help="Run once before, to cache kernels.")
    parser.add_argument("--arms", nargs="+", default=["ours", "release", "release, lean"])
    parser.add_argument("--verbose", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        releases.compile_package()
        tree = releases.compile_package(releases.export(args.commit, folder))
        released = releases.environment(tree)
        arms = {
            "ours": ([args.model], {}),
            "release": ([args.model], released),
            "release, lean": ([args.model, "workers=1", "encoders=[]"], released),
        }
        runs = {name: [] for name in args.arms}
        for _ in range(args.rounds):
            for name, results in runs.items():
                results.append(start(*arms[name], args.verbose))
    rows = [
        [name, *(Figure(tuple(run[key] for run in results)) for key in ("seconds", "mib"))]
        for name, results in runs.items()
    ]
    print_table(["Server", "First token, s", "Memory, MiB"], rows)

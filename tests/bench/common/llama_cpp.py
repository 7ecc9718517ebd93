"""llama.cpp as a peer: its programs, and the search for its best settings."""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from support.cluster import Process, free_port, wait_for

FLASH_ATTENTION = ["-fa on", "-fa off"]
KV_LAYOUTS = ["--kv-unified", "--no-kv-unified"]
CLEAR_WIN = 1.25


def model_files(paths):
    return [shlex.join(["-m", path]) for path in paths]


def best_options(rate, choices):
    """Start from the first of each list of choices, and keep any other that raises `rate`.

    A narrow winner must win a rematch too, or one lucky run could saddle the peer with it.
    """
    chosen = [options[0] for options in choices]
    if all(len(options) == 1 for options in choices):
        return " ".join(chosen)

    def tried(options):
        result = rate(" ".join(options))
        print(f"  llama.cpp {' '.join(options)}: {result:.1f}", file=sys.stderr, flush=True)
        return result

    best = tried(chosen)
    for at, options in enumerate(choices):
        for option in options[1:]:
            other = [*chosen[:at], option, *chosen[at + 1 :]]
            result = tried(other)
            if best < result < CLEAR_WIN * best:
                best, result = (best + tried(chosen)) / 2, (result + tried(other)) / 2
            if result > best:
                best, chosen = result, other
    return " ".join(chosen)


class LlamaCpp:
    def __init__(self, folder, threads):
        # Unpinned, two of its spinning threads sometimes share a core, and it crawls.
        mask = sum(1 << core for core in sorted(os.sched_getaffinity(0))[:threads])
        self._folder, self._threads = Path(folder), f"-t {threads} -C {mask:#x} --cpu-strict 1"

    def prefill_rate(self, options, length):
        """A short prompt warms it up, where it would repeat the whole one."""
        return self._bench(f"{options} -p 32,{length} -n 0 --no-warmup")

    def perplexity(self, options, text, context, chunks):
        """It scores the second half of each chunk."""
        command = self._command("llama-perplexity", f"{options} -c {context} --chunks {chunks}")
        done = subprocess.run([*command, "-f", text], capture_output=True, text=True, check=True)
        return float(re.findall(r"PPL = ([\d.]+)", done.stdout + done.stderr)[-1])

    def tokens(self, model, text):
        command = [self._folder / "llama-tokenize", "-m", model, "-f", text, "--ids", "--no-escape"]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        return json.loads(done.stdout[done.stdout.rindex("[") :])

    @contextmanager
    def serve(self, options):
        """The URL of a new `llama-server`, which remembers no prompt and no n-gram."""
        port = free_port()
        url = f"http://127.0.0.1:{port}"

        def is_ready():
            assert process.popen.poll() is None, process.output()
            with suppress(httpx.TransportError):
                return httpx.get(f"{url}/health", trust_env=False).is_success

        with tempfile.NamedTemporaryFile() as log:
            command = self._command("llama-server", f"{options} --host 127.0.0.1 --port {port}")
            process = Process(command, log.name)
            try:
                wait_for(is_ready)
                yield url
            finally:
                process.kill()

    def _command(self, program, options):
        return [self._folder / program, *shlex.split(f"{self._threads} {options}")]

    def _bench(self, options):
        return self._run("llama-bench", f"{options} -r 1 -o jsonl")["avg_ts"]

    def _run(self, program, options):
        done = subprocess.run(self._command(program, options), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-2000:]
        return json.loads(done.stdout[done.stdout.rindex("{") :])

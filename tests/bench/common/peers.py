"""The engines that the CPU back end races. Each is a function from a `Shape` to its `Rates`."""

import json
import os
import re
import shlex
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import psutil

from bench.common.llama_cpp import LlamaCpp

WAKING_S = 0.2  # for the timers that ran out while a server was stopped


class Shape(NamedTuple):
    """Each sequence has a prompt of its own, and then decodes `tokens`."""

    sequences: int
    prompt: int
    tokens: int


WARM_UP = Shape(2, 256, 4)


class Rates(NamedTuple):
    prefill: float
    decode: float


class GgmlEngine(LlamaCpp):
    """llama.cpp. Each run is a new process of one of its benchmarks."""

    def variants(self, model):
        """Return {its settings: engine}. `llama-bench` spells its switches with a number."""
        spellings = {"--repack": "--repack 1", "--no-repack": "--repack 0"}
        if re.search(r"f16\.gguf$", model, re.IGNORECASE):  # It repacks only quantised types.
            del spellings["--no-repack"]
        return {
            flag: self._engine(model, f"-fa on {spelled}", f"-fa on --no-kv-unified {flag}")
            for flag, spelled in spellings.items()
        }

    def _engine(self, model, prefill_options, batch_options):
        file = shlex.join(["-m", model])

        def run(shape):
            if not shape.tokens:
                return Rates(self.prefill_rate(f"{file} {prefill_options}", shape.prompt), 0)
            return self._batched(f"{file} {batch_options}", *shape)

        return run

    def _batched(self, options, sequences, prompt, tokens):
        context = sequences * (prompt + tokens + -(prompt + tokens) % 256)
        options += f" -npl {sequences} -npp {prompt} -ntg {tokens} -c {context}"
        row = re.findall(r"^\| +\d.*", self._output("llama-batched-bench", options), re.MULTILINE)
        cells = row[-1].split("|")
        return Rates(float(cells[6]), float(cells[8]))

    def _output(self, program, options):
        done = subprocess.run(
            self._command(program, options),
            env=os.environ | self._env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        assert done.returncode == 0, done.stdout[-2000:]
        return done.stdout

    @property
    def _env(self):
        return {}


class IkEngine(GgmlEngine):
    """ik_llama.cpp, which has flash attention by default, and leaves pinning to OpenMP."""

    def __init__(self, folder, threads):
        self._folder, self._threads = Path(folder), f"-t {threads}"

    def variants(self, model):
        return {
            "default": self._engine(model, "", ""),
            "-rtr": self._engine(model, "-rtr 1", "-rtr"),
        }

    def prefill_rate(self, options, length):
        output = self._output("llama-bench", f"{options} -p 32,{length} -n 0 -r 1 -o json")
        return float(re.findall(r'"avg_ts": ([\d.]+)', output)[-1])

    @property
    def _env(self):
        return {"OMP_PROC_BIND": "true"}


def _signal(processes, send):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            send(process)


def in_turn(server, work):
    """Stop a server's processes, and return a `work` that lets them run while it does."""
    _signal(server.family(), psutil.Process.suspend)

    def run(*arguments):
        _signal(server.family(), psutil.Process.resume)
        time.sleep(WAKING_S)
        try:
            return work(*arguments)
        finally:
            _signal(server.family(), psutil.Process.suspend)

    return run


def post(url, route, body):
    """The client is minimal, since it shares the cores with the servers."""
    with closing(HTTPConnection(urlsplit(url).netloc, timeout=600)) as connection:
        connection.request("POST", route, json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        answer = response.read()
        assert response.status == 200, answer


@contextmanager
def driven(python, kind, settings, env=None):
    """Start `peer_driver.py`, and give a function that asks it one thing.

    Between questions its processes are stopped, since idle engines spin.
    """
    command = [python, Path(__file__).with_name("peer_driver.py"), kind, json.dumps(settings)]
    with tempfile.TemporaryFile("w+") as log:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        child = psutil.Popen(command, env=os.environ | (env or {}), text=True, **pipes)

        def family():
            return [*child.children(recursive=True), child]

        def ask(**question):
            _signal(family(), psutil.Process.resume)
            with suppress(BrokenPipeError):  # It has stopped, which is reported below.
                print(json.dumps(question), file=child.stdin, flush=True)
            answer = child.stdout.readline()
            if not answer:
                log.seek(0)
                raise RuntimeError(f"{kind} stopped:\n{log.read()[-3000:]}")
            _signal(family(), psutil.Process.suspend)
            return json.loads(answer)

        try:
            yield ask
        finally:
            _signal(family(), psutil.Process.kill)


@contextmanager
def driven_engine(python, kind, settings, env=None):
    """The first run waits for the start, and warms the engine up."""
    with driven(python, kind, settings, env) as ask:
        ask(**WARM_UP._asdict())
        yield lambda shape: Rates(*ask(**shape._asdict()))

"""Real servers in subprocesses. They keep to loopback, and end with all that they started."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
import openai
import psutil
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
START_TIMEOUT_S = 240


def free_port():
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        return sock.getsockname()[1]


def wait_for(condition, timeout_s=90):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout_s} s"
        time.sleep(0.05)
    return value


def script(name):
    return str(Path(sys.executable).with_name(name))


class Process:
    """A command, with its output in a file."""

    def __init__(self, command, log, env=None, stdin=subprocess.DEVNULL):
        self._log = Path(log)
        with self._log.open("w") as file:
            self.popen = subprocess.Popen(
                command,
                env=os.environ | (env or {}),
                stdin=stdin,
                text=True,
                stdout=file,
                stderr=file,
            )

    def output(self):
        return self._log.read_text()

    def family(self):
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(self.popen.pid)
            return [parent, *parent.children(recursive=True)]
        return []

    def kill(self):
        for process in self.family() if self.popen.poll() is None else ():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.popen.wait()


class Endpoint:
    def __init__(self, port, api_key="none", host="127.0.0.1"):
        self.port = port
        self.url = f"http://{host}:{port}"
        # No connection is kept, so that requests spread over the routers.
        options = {"timeout": 120, "limits": httpx.Limits(max_keepalive_connections=0)}
        self.http = httpx.Client(base_url=self.url, trust_env=False, **options)
        self.http.headers["Authorization"] = f"Bearer {api_key}"
        self._client_options = {"base_url": f"{self.url}/v1", "api_key": api_key, "max_retries": 0}
        self.client = openai.OpenAI(timeout=120, **self._client_options)

    def async_client(self):
        return openai.AsyncOpenAI(timeout=120, **self._client_options)

    def is_ready(self):
        with suppress(httpx.TransportError):
            return self.http.get("/ready").status_code == 200
        return False

    def workers(self, model=None):
        """Those that are ready."""
        listed = self.http.get("/workers").raise_for_status().json()["workers"]
        return [w for w in listed if w["state"] == "ready" and model in (None, w["model"])]

    def encoders(self):
        return self.http.get("/workers").raise_for_status().json()["encoders"]

    def wait_for_workers(self, model, count):
        """Until a run of answers agrees, since each router finds its workers itself."""
        wait_for(lambda: all(len(self.workers(model)) == count for _ in range(10)))
        return self.workers(model)

    def samples(self):
        page = self.http.get("/metrics").raise_for_status().text
        return [s for family in text_string_to_metric_families(page) for s in family.samples]

    def metric(self, name, **labels):
        """The sum of the series `prefixserve_NAME` that have these labels. There must be one."""
        name = f"prefixserve_{name}"
        found = [s for s in self.samples() if s.name == name and labels.items() <= s.labels.items()]
        assert found, f"no series {name} with {labels}"
        return sum(sample.value for sample in found)


class Server(Endpoint):
    """`prefixserve serve` on a free port, with `settings` as its config, or the built-in one."""

    def __init__(self, settings=None, arguments=(), env=None, api_key="none"):
        super().__init__(free_port(), api_key)
        self._settings, self._arguments, self._env = settings, list(arguments), env or {}

    def __enter__(self):
        # Not pytest's folder: Ray puts sockets here, and their paths must be short.
        self._folder = tempfile.TemporaryDirectory(prefix="ps-", ignore_cleanup_errors=True)
        folder = Path(self._folder.name)
        command = [script("prefixserve"), "serve", "--port", str(self.port), *self._arguments]
        if self._settings is not None:
            (folder / "config.yaml").write_text(yaml.safe_dump(self._settings))
            command += ["--config", str(folder / "config.yaml")]
        self.process = Process(command, folder / "log", {"RAY_TMPDIR": str(folder)} | self._env)
        try:
            wait_for(self._has_started, START_TIMEOUT_S)
        except BaseException:
            print(self.process.output(), file=sys.stderr)
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self._folder.cleanup()

    def routers(self):
        return [process for process in self.process.family() if _is_router(process)]

    def restart_routers(self):
        """Kill both, and wait until a run of scrapes agrees: each has to learn of the other."""
        routers = self.routers()
        assert len(routers) == 2
        for router in routers:
            router.kill()
        wait_for(lambda: not any(router.is_running() for router in routers) and self.is_ready())
        wait_for(lambda: all(self.routers_on_the_page() == 2 for _ in range(20)))

    def routers_on_the_page(self):
        return len({sample.labels.get("router") for sample in self.samples()} - {None})

    def _has_started(self):
        assert self.process.popen.poll() is None, "the server exited"
        return "prefixserve: serving" in self.process.output()


def _is_router(process):
    with suppress(psutil.NoSuchProcess):  # such as a worker that was just killed
        return "".join(process.cmdline()[:1]).strip().endswith(":router")
    return False


def kill(worker, number=signal.SIGKILL):
    """`worker` is an entry of `/workers`, of a server that this process started."""
    process = psutil.Process(worker["pid"])
    assert psutil.Process() in process.parents()
    process.send_signal(number)


@pytest.fixture(scope="session")
def cluster(tiny_model, adapter_folder):
    """Two routers; `tiny` on two workers; `other`; an encoder.

    `other` has the same weights, on one worker of two ranks with a short queue.
    A test that kills a worker must wait for its replacement.
    """
    tiny = {"model": tiny_model, "kv_cache_gb": 0.05}
    other = {"served_model_name": "other", "max_running_sequences": 4, "max_waiting_requests": 4}
    other["tensor_parallel_size"] = 2
    lora = {"folder": str(adapter_folder)}
    settings = {
        "models": [tiny | {"served_model_name": "tiny", "workers": 2, "lora": lora}, tiny | other],
        "encoders": [{"model": ENCODER}],
        "routers": 2,
        "failover": {"stall_timeout_s": 3, "worker_wait_s": 120},
    }
    with Server(settings) as server:
        yield server

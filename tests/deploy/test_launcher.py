"""What `serve` does when one of its own processes dies, and what it says at the start."""

import os
import signal
import sys
from contextlib import closing

import psutil
import pytest
from ray.serve.schema import HTTPOptionsSchema

from prefixserve.configs.access import API_KEYS_VARIABLE
from prefixserve.configs.settings import Settings
from prefixserve.deploy.cli.startup.checker import Checker
from prefixserve.deploy.cli.startup.summary import summary
from support.cluster import Process, wait_for
from support.processes import is_alive


class Unpicklable(ValueError):
    def __init__(self, subject, problem):
        super().__init__(f"{subject} {problem}")


def die_by_signal():
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)  # A fork inherits the handlers of earlier tests.
    os.kill(os.getpid(), signal.SIGUSR1)


def fail():
    raise Unpicklable("the model", "is wrong")


@pytest.mark.parametrize(
    ("prepare", "said"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL; .* out of memory"),
        (die_by_signal, "killed by signal"),
        (lambda: os._exit(3), "status 3"),
        (fail, "^the model is wrong$"),
        (lambda: {}["key"], "KeyError"),
    ],
)
def test_a_checking_process_that_dies_or_fails_ends_the_wait_with_the_cause(prepare, said):
    with closing(Checker(prepare)) as checker, pytest.raises((OSError, ValueError), match=said):
        checker.result()


LAUNCHER = """
import subprocess, time
from prefixserve.deploy.cli.startup.checker import Checker
from prefixserve.deploy.cli.startup.reaper import Reaper

bystander = subprocess.Popen(["sleep", "600"])
checker = Checker(lambda: time.sleep(600))
reaper = Reaper()
raylet = subprocess.Popen(["sh", "-c", "sleep 600 & echo; wait"], stdout=subprocess.PIPE)
raylet.stdout.readline()
reaper.stop_polling()
print(bystander.pid, flush=True)
time.sleep(600)
"""


def test_a_killed_launchers_processes_end_but_not_those_that_it_had_before(tmp_path):
    launcher = Process([sys.executable, "-c", LAUNCHER], tmp_path / "log")
    try:
        bystander = psutil.Process(int(wait_for(launcher.output)))
        family = set(launcher.family()) - {bystander}
        assert len(family) == 5
        launcher.popen.kill()
        wait_for(lambda: not any(map(is_alive, family)))
        assert is_alive(bystander)
        bystander.kill()
    finally:
        launcher.kill()


@pytest.mark.parametrize(
    ("host", "keys", "warns"), [("0.0.0.0", "", True), ("0.0.0.0", "k", False), ("::1", "", False)]
)
def test_the_start_warns_of_a_server_that_anyone_can_use(monkeypatch, host, keys, warns):
    monkeypatch.setenv(API_KEYS_VARIABLE, keys)
    settings = Settings(encoders=[{"model": "e"}])
    lines = summary(settings, {}, HTTPOptionsSchema(host=host), [])
    assert any("no API keys" in line for line in lines) == warns

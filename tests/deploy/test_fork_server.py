"""Ray's processes start as forks only when that gives what a fresh start would."""

import json
import subprocess
import sys

import pytest

from prefixserve.deploy.cli.startup import fork_server

PROBE = """
import json, os, sys
print(json.dumps({
    "forked": "torch" in sys.modules,
    "serve": "ray.serve" in sys.modules,
    "arguments": sys.argv[1:],
    "variables": [os.environ.get(name) for name in ("GIVEN", "RAY_SERVE_X", "PYTHONSAFEPATH")],
}))
"""
LAUNCHER = """
import json, os, subprocess, sys
from pathlib import Path
from prefixserve.deploy.cli.startup import fork_client, fork_server

folder = Path(sys.argv[1])
fork_server._GPU_DEVICES = ()
fork_server.serve_ray(fork_server.start(), folder)

def start(**runtime):
    context = f"--serialized-runtime-env-context={json.dumps(runtime)}"
    command = [fork_client.__file__, folder / "probe.py", "--id=1", context, "--language=PYTHON"]
    environment = os.environ | {"GIVEN": "by Ray"}
    print(subprocess.check_output([sys.executable, *command], env=environment, text=True), end="")

start(env_vars={"RAY_SERVE_X": "1"})
start(env_vars={"RAY_SERVE_X": "1", "HF_HOME": "/read/on/import"})
start(env_vars={"RAY_SERVE_X": "1"}, command_prefix=["cd", "/", "&&"])
(folder / "forks").unlink()
start(env_vars={"RAY_SERVE_X": "1"})
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the fork server")
def test_a_process_is_forked_unless_its_environment_differs_or_the_fork_fails(tmp_path_factory):
    folder = tmp_path_factory.mktemp("f")  # A socket's path must be short.
    (folder / "probe.py").write_text(PROBE)
    output = subprocess.check_output([sys.executable, "-c", LAUNCHER, folder], text=True)
    same = {"serve": False, "arguments": ["--id=1"], "variables": ["by Ray", "1", None]}
    expected = [same | {"forked": forked} for forked in (True, False, False, False)]
    assert list(map(json.loads, output.splitlines())) == expected


def test_nothing_is_forked_after_an_upgrade(monkeypatch):
    assert not fork_server._code_has_changed()
    monkeypatch.setattr("prefixserve.workers.models.identity.CODE", "an earlier release")
    assert fork_server._become_ray_worker(client=None) is None  # It leaves the client unanswered.


def test_a_machine_with_a_gpu_has_no_fork_server(monkeypatch, tmp_path):
    monkeypatch.setattr(fork_server, "_GPU_DEVICES", [tmp_path])
    assert fork_server.start() is None

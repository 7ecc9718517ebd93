"""What Ray runs to start a Python process, in place of its own `setup_worker.py`.

It asks the launcher for a fork of the fork server, and hands over to Ray's script if that will not
do. This file runs as a script and must start quickly, so it imports nothing from the package.
"""

import argparse
import json
import os
import socket
import sys
from importlib.util import find_spec

ADDRESS_VARIABLE = "PREFIXSERVE_FORK_ADDRESS"

# The variables that a runtime environment may set in a fork, since no import has read them yet or
# the fork server has the same value. Any other might have changed what the imports did.
_LATE_VARIABLES = ("HOME", "OMP_NUM_THREADS", "RAY_worker_niceness")
_LATE_PREFIXES = ("RAY_SERVE_",)


def _fork(arguments: list[str]) -> bool:
    """Ask for a fork that runs the command in Ray's `arguments`, and return whether one does."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--serialized-runtime-env-context", dest="runtime")
    parser.add_argument("--language")
    options, command = parser.parse_known_args(arguments)
    runtime = json.loads(options.runtime or "{}")
    variables = runtime.pop("env_vars", {})
    same_python = runtime.pop("py_executable", sys.executable) == sys.executable
    can_fork = (
        options.language == "PYTHON"
        and same_python
        and command[0].endswith(".py")  # a script, and not a flag for the interpreter
        and not any(runtime.values())  # such as a working folder or a container
        and all(name in _LATE_VARIABLES or name.startswith(_LATE_PREFIXES) for name in variables)
        and not any("$" in value for value in variables.values())  # Ray expands such values
    )
    if not can_fork:
        return False
    request = {"command": command, "environment": os.environ | variables}
    try:
        with socket.socket(socket.AF_UNIX) as launcher:
            launcher.connect(os.environ[ADDRESS_VARIABLE])
            socket.send_fds(launcher, [b"\0"], [sys.stdout.fileno(), sys.stderr.fileno()])
            launcher.sendall(json.dumps(request).encode())
            launcher.shutdown(socket.SHUT_WR)
            return bool(launcher.recv(16))
    except OSError:
        return False


def _start_as_ray_does(arguments: list[str]) -> None:
    ray = find_spec("ray")
    assert ray and ray.origin
    script = os.path.join(os.path.dirname(ray.origin), "_private", "workers", "setup_worker.py")
    os.execv(sys.executable, [sys.executable, script, *arguments])


if __name__ == "__main__" and not _fork(sys.argv[1:]):
    _start_as_ray_does(sys.argv[1:])

"""Starts Ray's Python processes as forks of one that has already imported what they need.

Importing torch, transformers and Ray takes seconds. Without this, Serve's controller, the process
that builds the application, each router and each worker would do it in turn, and so would every
worker that wakes or is replaced.

Ray runs `fork_client.py` to start a process. That script calls the launcher, which has Python's
fork server make the process.
"""

import json
import os
import runpy
import signal
import socket
import sys
from contextlib import suppress
from multiprocessing import forkserver, get_context, set_start_method
from multiprocessing.context import ForkServerContext
from pathlib import Path
from threading import Thread

from . import fork_client

_GPU_DEVICES = ("/dev/nvidiactl", "/dev/dxg")  # the second is WSL's
_SERVER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",  # No import starts threads. Each worker sets torch's count itself.
    "PYTHONSAFEPATH": "1",  # No file in the current folder passes for a library.
}


def start() -> ForkServerContext | None:
    """Start the fork server, without waiting for its imports. It ends with its last child.

    Returns None where forking is unsafe: off Linux, and where an import might initialise CUDA.
    """
    if sys.platform != "linux" or any(map(os.path.exists, _GPU_DEVICES)):
        return None
    context = get_context("forkserver")
    context.set_forkserver_preload([f"{__package__}.preloaded"])
    environment = dict(os.environ)
    os.environ.update(_SERVER_ENVIRONMENT)
    on_interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)  # The server inherits this.
    try:
        forkserver.ensure_running()
    except OSError:  # such as a temporary folder whose path is too long for a socket
        return None
    finally:
        signal.signal(signal.SIGINT, on_interrupt)
        for name in _SERVER_ENVIRONMENT:
            del os.environ[name]
        os.environ.update(environment)
    return context


def kill() -> None:
    """End the fork server, so that nobody waits for its imports any longer."""
    if pid := forkserver._forkserver._forkserver_pid:  # type: ignore[attr-defined]
        os.kill(pid, signal.SIGKILL)  # It has not been collected, so the id is still its own.


def serve_ray(context: ForkServerContext, private_folder: Path) -> None:
    """Have the Ray that this process is about to start get its processes from the fork server."""
    from ray._private import ray_constants

    address = str(private_folder / "forks")
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(address)
    listener.listen()
    Thread(target=_accept, args=[context, listener], name="forks", daemon=True).start()
    os.environ[fork_client.ADDRESS_VARIABLE] = address
    ray_constants.SETUP_WORKER_FILENAME = fork_client.__file__


def _accept(context: ForkServerContext, listener: socket.socket) -> None:
    while True:
        # A client whose connection closes without an answer starts its process as Ray would.
        with suppress(OSError, EOFError), listener.accept()[0] as client:
            context.Process(target=_become_ray_worker, args=[client]).start()


def _become_ray_worker(client: socket.socket) -> None:
    """Take on the client's output, environment and command, as if Ray had started this process."""
    if _code_has_changed():
        return
    os.setpgid(0, 0)  # so that Ctrl-C reaches only the launcher, which lets requests finish
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Ray cancels tasks through it.
    # With the start method that a fork inherits, each killed worker would leak a named semaphore.
    set_start_method(None, force=True)
    with client, client.makefile("rb") as stream:
        _, outputs, _, _ = socket.recv_fds(client, 1, 2)
        request = json.load(stream)
        for number, output in enumerate(outputs, 1):
            os.dup2(output, number)
            os.close(output)
        for name in os.environ.keys() - request["environment"].keys():
            del os.environ[name]
        os.environ.update(request["environment"])
        client.sendall(b"started")
    sys.argv = request["command"]
    runpy.run_path(sys.argv[0], run_name="__main__")


def _code_has_changed() -> bool:
    """Return whether an upgrade has replaced the code since the fork server imported it.

    A fork would then mix old modules with new kernels, under the identity of the old code.
    """
    from ....workers.models.identity import CODE, digest_source

    return digest_source(Path(__file__).parents[3]) != CODE

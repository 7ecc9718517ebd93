"""A small process that ends Ray's processes when the launcher has gone, even by SIGKILL.

The kernel ends the launcher's own children. Ray's agents are grandchildren, and would spend a
minute trying to report the raylet's death to a control store that has died too.

This file runs as a script, so it imports nothing from the package.
"""

import os
import select
import subprocess
import sys
from contextlib import suppress
from multiprocessing import forkserver

import psutil

_POLL_S = 0.2


class Reaper:
    """The launcher's handle on the reaper.

    Children that the launcher already had are spared, except the fork server, whose own children
    are Ray's.
    """

    def __init__(self) -> None:
        spared = {child.pid for child in psutil.Process().children(recursive=True)}
        spared.discard(forkserver._forkserver._forkserver_pid)  # type: ignore[attr-defined]
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, *map(str, [os.getpid(), *spared])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,  # so that Ctrl-C and a hang-up do not reach it
        )

    def stop_polling(self) -> None:
        """Tell the reaper that Ray's agents are running, and wait until it has noted them."""
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            self._process.stdin.write(b"\n")
        self._process.stdout.read()

    def close(self) -> None:
        """End whatever Ray's own shutdown has left running."""
        self._process.communicate()


def _watch(launcher_pid: int, *spared_pids: int) -> None:
    """Note the launcher's descendants while Ray starts, and kill them when the launcher ends.

    They must be noted early, because an orphan no longer shows its ancestry.
    """
    noted: set[psutil.Process] = set()
    with suppress(psutil.NoSuchProcess):
        launcher = psutil.Process(launcher_pid)
        started = False
        while not started:
            started = bool(select.select([sys.stdin], [], [], _POLL_S)[0])
            for child in launcher.children():
                if child.pid not in (os.getpid(), *spared_pids):
                    noted.update(_family(child))
    os.close(sys.stdout.fileno())  # lets `stop_polling` return
    sys.stdin.read()  # returns when the launcher closes the pipe, or dies
    for process in {each for ancestor in noted for each in _family(ancestor)}:
        with suppress(psutil.NoSuchProcess):
            process.kill()  # psutil first checks that the id has not been reused


def _family(process: psutil.Process) -> list[psutil.Process]:
    try:
        return [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


if __name__ == "__main__":
    _watch(*map(int, sys.argv[1:]))

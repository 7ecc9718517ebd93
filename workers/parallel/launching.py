"""How a leader starts its followers."""

import os
import subprocess
import sys
from dataclasses import dataclass
from typing import Protocol

from ..common.transport.codec import pack

_FOLLOWER = "prefixserve.workers.serving.follower"


@dataclass(frozen=True)
class JoinInfo:
    """All that a follower needs to join its leader."""

    address: tuple[str, int]
    secret: bytes
    index: int
    size: int


class RankProcess(Protocol):
    """A follower's process, as its leader controls it."""

    def alive(self) -> bool: ...

    def kill(self) -> None: ...


class RankLauncher:
    """Starts followers as subprocesses. A subclass starts them as Ray actors.

    It avoids `multiprocessing`, which would run the caller's script again in each process.
    """

    host = "127.0.0.1"  # where followers reach the leader
    machine = "local"  # names the leader's machine; ranks that give the same name share memory
    hang_timeout_s = 60.0

    def start(self, join_info: JoinInfo) -> RankProcess:
        return _Subprocess(join_info)

    def lost(self) -> None:
        """React to a follower that has died or hung, after the others have been killed.

        Any thread may call this.
        """


class _Subprocess:
    def __init__(self, join_info: JoinInfo) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", _FOLLOWER],
            stdin=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,  # Ctrl-C cancels a call of `LLM`, and must spare the ranks.
        )
        assert self._process.stdin
        with self._process.stdin as pipe:
            pipe.write(pack(join_info))

    def alive(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

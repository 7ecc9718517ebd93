"""How a leader starts its followers."""

import os
import pickle
import subprocess
import sys
from dataclasses import dataclass
from typing import Protocol

_FOLLOWER = "prefixserve.workers.serving.follower"


@dataclass(frozen=True)
class JoinInfo:
    """All that a follower needs to join its leader."""

    address: tuple[str, int]
    secret: bytes
    index: int
    size: int


class RankProcess(Protocol):
    def alive(self) -> bool: ...

    def kill(self) -> None: ...


class RankLauncher:
    """Starts subprocesses. Not by `multiprocessing`, which would run the caller's script again."""

    host = "127.0.0.1"  # where followers reach the leader
    machine = "local"  # the leader's. Ranks that give the same name share memory.
    hang_timeout_s = 60.0

    def start(self, ticket: JoinInfo) -> RankProcess:
        return _Subprocess(ticket)

    def lost(self) -> None:
        """From any thread: a follower has died or hung, and the rest have been killed."""


class _Subprocess:
    def __init__(self, ticket: JoinInfo) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", _FOLLOWER],
            stdin=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,  # Ctrl-C cancels a call of `LLM`, and must leave the ranks
        )
        assert self._process.stdin
        with self._process.stdin as pipe:
            pickle.dump(ticket, pipe)

    def alive(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

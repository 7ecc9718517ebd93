"""What `serve` prints: its own lines and its replicas', and none of Ray's."""

import os
import re
import sys
from pathlib import Path
from threading import Thread

from ...workers.common.logs import LEVEL_VARIABLE, PIPE_VARIABLE
from ..terminal import inert


def say(text: str) -> None:
    """Later lines are indented, so that quoted text cannot pass for a message of its own."""
    indented = re.sub(r"\n(?!  )", "\n  ", inert(text))
    sys.stderr.write(f"prefixserve: {indented}\n")
    sys.stderr.flush()


def relay_replicas(folder: Path, level: str) -> dict[str, str]:
    """Returns the environment in which replicas log to this process."""
    os.mkfifo(pipe := folder / "log")
    Thread(target=_relay, args=[os.open(pipe, os.O_RDWR)], daemon=True).start()
    return {PIPE_VARIABLE: str(pipe), LEVEL_VARIABLE: level.upper()}


def _relay(fd: int) -> None:
    with open(fd, errors="replace", newline="\n") as lines:
        for line in lines:
            stream = sys.stdout if line.startswith('{"') else sys.stderr  # the request log
            stream.write(inert(line))
            stream.flush()

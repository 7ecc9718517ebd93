"""Prints the lines of `serve` and of its replicas, and none of Ray's."""

import os
import re
import sys
from pathlib import Path
from threading import Thread

from ...workers.common.logs import LEVEL_VARIABLE, PIPE_VARIABLE
from ..terminal import inert


def say(text: str) -> None:
    """Print a message to standard error.

    Its later lines are indented, so that quoted text cannot pass for a message of its own.
    """
    indented = re.sub(r"\n(?!  )", "\n  ", inert(text))
    sys.stderr.write(f"prefixserve: {indented}\n")
    sys.stderr.flush()


def relay_replicas(folder: Path, level: str) -> dict[str, str]:
    """Start copying the replicas' logs to this process's output, through a pipe in `folder`.

    Returns the environment variables that make replicas write to that pipe.
    """
    pipe = folder / "log"
    os.mkfifo(pipe)
    Thread(target=_relay, args=[os.open(pipe, os.O_RDWR)], daemon=True).start()
    return {PIPE_VARIABLE: str(pipe), LEVEL_VARIABLE: level.upper()}


def _relay(fd: int) -> None:
    with open(fd, errors="replace", newline="\n") as lines:
        for line in lines:
            # Lines of JSON are the request log, which goes to standard output.
            stream = sys.stdout if line.startswith('{"') else sys.stderr
            stream.write(inert(line))
            stream.flush()

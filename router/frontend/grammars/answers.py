"""Validates finished answers against the keywords that their grammar could not enforce.

A client's schema can make validation take exponential time, and Python's regular expressions hold
the interpreter's lock throughout. So `validator.py` runs in child processes, which the kernel ends
when an answer has had its CPU time.
"""

import atexit
import json
import subprocess
import sys
from collections import defaultdict, deque
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from ....workers.common.executors import TenantExecutor
from ....workers.common.protocol.errors import InvalidRequest
from ..events import Choice, Finish, Text
from ..options.options import Caller
from .tree import Schema

_COMMAND = (sys.executable, "-P", str(Path(__file__).with_name("validator.py")))
_VALIDATION_EXECUTOR = TenantExecutor(2)  # its threads also bound the number of processes
_idle_processes: deque[subprocess.Popen[bytes]] = deque()


class AnswerCheck:
    """Collects the text of one call's choices, and validates each when it ends."""

    def __init__(self, schema: Schema, unenforced: Collection[str], caller: Caller) -> None:
        self._schema = schema
        self._unenforced = sorted(unenforced)
        self._tenant = caller.tenant.id
        self._cpu_s = caller.limits.schema_cpu_s
        self._field = caller.names.get("response_format", "response_format")
        self._texts: defaultdict[int, list[str]] = defaultdict(list)

    async def add(self, choices: list[Choice]) -> None:
        """Takes the choices' next pieces, and validates each answer that has finished.

        An invalid answer raises `InvalidRequest`. A choice that was cut short or called a tool is
        not checked.
        """
        for choice in choices:
            for event in choice.events:
                if isinstance(event, Text):
                    self._texts[choice.index].append(event.text)
                elif isinstance(event, Finish):
                    text = "".join(self._texts.pop(choice.index, ()))
                    if event.reason == "stop":
                        await _VALIDATION_EXECUTOR.run(self._tenant, self._validate, text)

    def _validate(self, text: str) -> None:
        job = [self._schema, self._unenforced, text, self._cpu_s]
        if not (reply := _run_job(json.dumps(job).encode())):
            raise InvalidRequest(
                f"The answer cannot be checked against {', '.join(self._unenforced)} within this "
                f"server's {self._cpu_s:g} seconds. Simplify the schema.",
                self._field,
            )
        if problem := json.loads(reply):
            raise InvalidRequest(problem, self._field)


def _run_job(job: bytes) -> bytes:
    """Returns a validator's reply, which is empty if the process ended without one."""
    process = _take_process()
    assert process.stdin and process.stdout
    process.stdin.write(job + b"\n")
    process.stdin.flush()
    if reply := process.stdout.readline():
        _idle_processes.append(process)
    else:
        process.communicate()
    return reply


def _take_process() -> subprocess.Popen[bytes]:
    """Returns an idle validator process that is still alive, or starts a new one."""
    with suppress(IndexError):
        while (process := _idle_processes.pop()).poll() is not None:
            process.communicate()
        return process
    # The child has its own session, so a terminal's Ctrl-C spares it. It ends when its input
    # closes.
    pipe = subprocess.PIPE
    return subprocess.Popen(_COMMAND, stdin=pipe, stdout=pipe, start_new_session=True)


@atexit.register
def _close_idle_processes() -> None:
    while _idle_processes:
        _idle_processes.pop().communicate()

"""Runs a stage's jobs within a time limit. Each is a process, since a CUDA fault spoils one."""

import json
import math
import os
import signal
import subprocess
import tempfile
import time
from collections import deque
from contextlib import suppress

from .events import EVENTS_VARIABLE

_POLL_S = 0.2
_LOG_BYTES = 8000


def run_stage(commands, limit_s, concurrency, save):
    """Run `{name: command}`, `concurrency` at a time. Each change calls `save({name: record})`."""
    records = {name: {"status": "not started"} for name in commands}
    waiting = deque(commands)
    running = []
    end = time.monotonic() + limit_s
    try:
        while waiting or running:
            while waiting and len(running) < concurrency:
                # A job gets up to twice an even share of the remaining time, so that a hang leaves
                # time for the others.
                turns = math.ceil(len(waiting) / concurrency)
                share_s = (end - time.monotonic()) * 2 / (turns + 1)
                name = waiting.popleft()
                running.append(Job(commands[name], share_s, records[name]))
                save(records)
            time.sleep(_POLL_S)
            if sum(job.poll() for job in running):
                save(records)
            running = [job for job in running if job.record["status"] == "running"]
    finally:
        for job in running:
            job.end("interrupted")
        save(records)


class Job:
    """One running command. It keeps `record` up to date with its status and its events."""

    def __init__(self, command, limit_s, record):
        self.record = record
        self._start = time.monotonic()
        self._limit_s = limit_s
        self._events = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._unfinished_line = b""
        reporting = {"PYTHONFAULTHANDLER": "1", "PYTHONUNBUFFERED": "1"}
        self._process = subprocess.Popen(
            command,
            env=os.environ | reporting | {EVENTS_VARIABLE: self._events.name},
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
        record.update(status="running", results=[])

    def poll(self):
        """Check on the process, ending it if it is late. Return whether the record changed."""
        code = self._process.poll()
        if code == 0:
            self.end("passed")
        elif code is not None:
            self.end("failed" if code > 0 else "crashed")
        elif time.monotonic() - self._start > self._limit_s:
            self._process.send_signal(signal.SIGABRT)  # Python prints where each thread is
            self._wait()
            self.end("timed out")
        else:
            return self._read_events()
        return True

    def end(self, status):
        """Kill whatever is left of the job, and record its status and the end of its log."""
        if self.record["status"] != "running":
            return
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._wait()
        with self._events, self._log:
            self._read_events()
            self._log.seek(0)
            self.record.update(
                status=status,
                exit_code=self._process.returncode,
                s=round(time.monotonic() - self._start, 1),
                log=_shortened(self._log.read()).decode(errors="replace"),
            )

    def _wait(self):
        with suppress(subprocess.TimeoutExpired):  # a process stuck in the driver may never end
            self._process.wait(1)

    def _read_events(self):
        *lines, self._unfinished_line = (self._unfinished_line + self._events.read()).split(b"\n")
        for event in map(json.loads, lines):
            if "result" in event:
                self.record["results"].append(event.pop("result"))
            self.record.update(event)
        return bool(lines)


def _shortened(log):
    """Keep the start of a stack dump, or else the end of the log, where a traceback ends."""
    dump = log.rfind(b"Fatal Python error")
    return log[-_LOG_BYTES:] if dump < 0 else log[max(0, dump - 1000) :][:_LOG_BYTES]

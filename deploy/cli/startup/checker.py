"""Runs the downloads and checks of `serve` in a process of their own, while Ray starts."""

import logging
import os
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import get_context, parent_process
from multiprocessing.connection import Connection
from multiprocessing.context import ForkServerContext
from threading import Thread
from typing import Any

from ..console import say
from . import fork_server
from .preparation import Prepared

_PROGRESS_S = 15


class Checker:
    """Runs `prepare` in a forked process, so that this process never has to import torch."""

    def __init__(
        self, prepare: Callable[[], Prepared], forks: ForkServerContext | None = None
    ) -> None:
        """Fork this process, or if given `forks` the fork server, once that has its imports."""
        context = forks or get_context("fork")
        self._pipe, sender = context.Pipe(duplex=False)
        output = logging.getLogRecordFactory(), warnings.filters
        self._process = context.Process(target=_check, args=[prepare, sender, *output])
        self._starting = Thread(target=self._start, args=[sender], daemon=True)
        if forks:
            self._starting.start()
        else:
            self._start(sender)
        self._began = time.monotonic()
        self._prepared: Prepared | None = None

    def result(self) -> Prepared:
        """Wait for the checks. Raises `ValueError` if one fails, or `OSError` if they crash."""
        if self._prepared is None:
            self._prepared = self._receive()
        return self._prepared

    def close(self) -> None:
        if self._starting.is_alive():
            fork_server.kill()
            self._starting.join()
        if self._process.pid:
            self._process.kill()
            self._process.join()
        self._pipe.close()

    def _start(self, sender: Connection) -> None:
        # Only the process keeps `sender` open, so that its death closes the pipe. The start fails
        # if the fork server has died.
        with sender, suppress(EOFError, ConnectionError):
            self._process.start()

    def _receive(self) -> Prepared:
        while not self._pipe.poll(_PROGRESS_S):
            if not sys.stderr.isatty():  # a terminal has the hub's own bars
                say(f"still downloading, after {time.monotonic() - self._began:.0f} s")
        if self._starting.is_alive():
            self._starting.join()
        try:
            outcome = self._pipe.recv()
        except EOFError:
            if not self._process.pid:
                raise ChildProcessError(
                    "the process that imports the libraries ended early; the machine or container "
                    "may be out of memory"
                ) from None
            self._process.join()
            ending = _ending(self._process.exitcode or 0)
            raise ChildProcessError(f"the process that checks the models {ending}") from None
        self._process.join()
        if isinstance(outcome, str):
            raise ValueError(outcome)
        return outcome


def _check(
    prepare: Callable[[], Prepared],
    sender: Connection,
    log_records: Callable[..., logging.LogRecord],
    warning_filters: Sequence[Any],
) -> None:
    """Send the result of `prepare`, or its failure as text, since not every exception pickles."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    logging.setLogRecordFactory(log_records)
    warnings.filters = warning_filters
    Thread(target=_exit_with_parent, daemon=True).start()
    try:
        sender.send(prepare())
    except (ValueError, OSError) as error:
        sender.send(str(error))
    except Exception:
        sender.send(f"checking the models failed unexpectedly:\n{traceback.format_exc()}")


def _exit_with_parent() -> None:
    parent = parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _ending(exit_code: int) -> str:
    """Describe how the checking process ended, as the rest of a sentence."""
    if exit_code == -signal.SIGKILL:
        return "was killed by SIGKILL; the machine or container may be out of memory"
    if exit_code < 0:
        return f"was killed by signal {-exit_code} ({signal.strsignal(-exit_code)})"
    return f"exited with status {exit_code} and no result"

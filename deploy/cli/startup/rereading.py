"""Reads the config again at each SIGHUP, and has the running server take in its models."""

import os
import signal
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from types import FrameType

from ray import serve

from ....configs.settings import Settings
from ..console import say
from .preparation import Prepared, configure

_POLL_S = 0.2
_LIVE_KEYS = ("models", "encoders")


class Rereader:
    """Notes each SIGHUP from its creation on, and acts on them once the server runs."""

    def __init__(self) -> None:
        self._asked = False
        self._had_terminal = os.isatty(sys.__stderr__.fileno()) if sys.__stderr__ else False
        if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # as under nohup
            self._had_terminal = False
        signal.signal(signal.SIGHUP, self._on_hangup)

    def run(self, application: str, started: Prepared) -> None:
        """Wait for signals, until one of them stops the server."""
        while True:
            time.sleep(_POLL_S)
            if self._asked:
                self._asked = False
                try:
                    _reread(application, started)
                except Exception as error:  # a bad file must not stop a running server
                    say(f"error: the config was not applied: {error}")

    def _on_hangup(self, _number: int, _frame: FrameType | None) -> None:
        if self._had_terminal and not os.isatty(2):
            raise KeyboardInterrupt  # the terminal has closed, which is the signal's first meaning
        self._asked = True


def _reread(application: str, started: Prepared) -> None:
    say("reading the config again")
    # Reading may import torch, which this process does without.
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        _, settings = pool.submit(configure, started.given, started.gpus).result()
    for key in Settings.model_fields:
        if key not in _LIVE_KEYS and getattr(settings, key) != getattr(started.settings, key):
            say(f"warning: `{key}` has changed, which takes effect only at a restart")
    lines = serve.get_app_handle(application).apply_config.remote(settings).result()
    for line in lines:
        say(line)
    say("finished reading the config" if lines else "finished reading the config; no model changed")

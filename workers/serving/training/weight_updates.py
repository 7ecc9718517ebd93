"""The steps of a weight update and of sleep, for a worker and for the offline `LLM`."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from threading import RLock
from typing import Generic, TypeVar, cast

from ...building.weights import UpdatableEngine
from ...common.protocol.control import Weights
from ...engine.engine import Engine
from ...engine.loop import EngineLoop
from ...models.checkpoint import ModelError
from ...models.loading.updates import TensorWriter

Result = TypeVar("Result")

_POLL_S = 0.002


@dataclass(frozen=True)
class _Call(Generic[Result]):
    """An `EngineCommand` that calls a function with the engine."""

    function: Callable[[UpdatableEngine], Result]

    def run(self, engine: Engine) -> Result:
        return self.function(cast(UpdatableEngine, engine))


class WeightUpdates:
    """Changes one engine's weights. Every method blocks, and raises `ModelError` for bad weights.

    `copies` is the folder in which the files of the present update are kept.
    """

    def __init__(self, loop: EngineLoop, copies: Path) -> None:
        self.current: Weights | None = None  # None for the weights that the engine started with
        self.is_loaded = True  # false while sleep has dropped the weights
        self._loop = loop
        self._copies = copies
        self._lock = RLock()

    def stage(self, weights: Weights | None) -> str:
        """Load weights on every rank while the engine goes on serving, and return their digest."""
        with self._lock:
            wait = self._call(lambda engine: engine.stage_weights(weights, str(self._copies)))
            outcomes = [wait()]
            if followers := self._call(UpdatableEngine.followers_staged):
                outcomes += followers.result()
            digests, errors = zip(*outcomes, strict=True)
            if any(errors) or len(set(digests)) > 1:
                self._discard(None)
                raise ModelError(max(errors) or "the ranks of a worker have read different files")
            return digests[0]

    def discard(self, weights: Weights) -> None:
        """Give up an update that will not be used, and delete the copy of its files."""
        with self._lock:
            self._discard(weights)

    def switch(self, weights: Weights | None) -> None:
        """Use these weights, once the engine is empty. The caller must hold new requests back."""
        with self._lock:
            self.stage(weights)  # This is quick if they are staged already.
            self._wait_until_empty()
            self._call(lambda engine: engine.switch_weights(weights), slow=True)
            previous = self.current
            self.current = weights
            self.is_loaded = True
            self._discard(None if previous == weights else previous)

    def free(self, weights_too: bool) -> None:
        """Free the KV cache and perhaps the weights, which `switch` then loads again."""
        with self._lock:
            self._wait_until_empty()
            self._call(lambda engine: engine.free_memory(weights_too))
            self.is_loaded = self.is_loaded and not weights_too

    def tensor_writer(self, update_id: str) -> TensorWriter:
        """Return a writer for the files of an update that comes as tensors."""
        current = self._call(lambda engine: engine.weights.checkpoint)
        return TensorWriter(current, self._copies / update_id)

    def _discard(self, weights: Weights | None) -> None:
        copy = str(self._copies / weights.id) if weights else None
        self._call(lambda engine: engine.discard_weights(copy))

    def _wait_until_empty(self) -> None:
        while not self._call(_is_empty):
            time.sleep(_POLL_S)

    def _call(self, function: Callable[[UpdatableEngine], Result], slow: bool = False) -> Result:
        return self._loop.execute(_Call(function), slow).result()


def _is_empty(engine: Engine) -> bool:
    """Whether no step can run. A cancelled request is idle, but may still be in a step's plan."""
    load = engine.load()
    return engine.idle and not (load.running or load.waiting)

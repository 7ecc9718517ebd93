"""The steps of a weight update and of sleep, for a worker and for the offline `LLM`."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from threading import RLock
from typing import Generic, TypeVar, cast

from ...building.weights import (
    DiscardWeights,
    FreeMemory,
    MakeRoom,
    Outcome,
    RecordGraphs,
    RestoreMemory,
    StageWeights,
    UpdatableEngine,
    WeightsCommand,
)
from ...common.protocol.control import SLEEP_PARTS, Weights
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
        self._loop = loop
        self._copies = copies
        self._lock = RLock()
        self._is_loaded = True  # false while the weights are dropped
        self._staged: str | None = None  # the id of the staged weights; "" is the original's
        self._freed: set[str] = set()  # the `SLEEP_PARTS` whose memory may be free
        self._lacks_graphs = False

    def loads_alone(self) -> bool:
        """Whether `make_room` must come before `stage`."""
        return self._call(lambda engine: engine.weights.loads_alone)

    def make_room(self, within_budget: bool = False) -> None:
        """Wait until the engine is empty, and free the memory that staging needs.

        On the CPU that is none, unless the weights must never be held twice, `within_budget`. The
        caller must hold new requests back until it has called `move_to`.
        """
        with self._lock:
            self._wait_until_empty()
            if self._loop.worker_info.backend == "cuda":
                self._free(MakeRoom(), SLEEP_PARTS)
            elif within_budget:
                # If the update fails, the present weights must still be somewhere.
                changed = self._call(lambda engine: engine.weights.checkpoint).watch.changed()
                self._free(FreeMemory(SLEEP_PARTS, not changed), SLEEP_PARTS)

    def stage(self, weights: Weights | None) -> str:
        """Load weights on every rank while the engine goes on serving, and return their digest."""
        with self._lock:
            outcomes = self._run(StageWeights(weights, str(self._copies)))
            digests, errors = zip(*outcomes, strict=True)
            if any(errors) or len(set(digests)) > 1:
                self._discard(None)
                raise ModelError(max(errors) or "the ranks of a worker have read different files")
            self._staged = _id_of(weights)
            return digests[0]

    def discard(self, weights: Weights | None) -> None:
        """Drop any staged weights, and delete the copy of the files of the update `weights`."""
        with self._lock:
            self._discard(weights)

    def move_to(self, weights: Weights | None, level: int, asleep: Collection[str]) -> None:
        """Use these weights, with the parts `asleep` at that level and the others awake.

        The caller must hold new requests back. Any change waits until the engine is empty.
        """
        freed = set(asleep if level else ())
        drops_weights = level == 2 and "weights" in freed
        if weights == self.current and not (freed or self._freed or self._lacks_graphs):
            return  # A pause must not wait for weights that are being staged.
        with self._lock:
            if weights != self.current or not (self._is_loaded or drops_weights):
                self._switch(weights)
            if freed:
                self._free(FreeMemory(sorted(freed), drops_weights), freed)
            if woken := self._freed - freed:
                if error := max(error for _, error in self._run(RestoreMemory(sorted(woken)))):
                    raise ModelError(f"the GPU's memory could not be taken back: {error}")
                self._freed = freed
            if self._lacks_graphs and not freed:
                self._call(lambda engine: engine.on_all_ranks(RecordGraphs()), slow=True)
                self._lacks_graphs = False

    def tensor_writer(self, update_id: str) -> TensorWriter:
        """Return a writer for the files of an update that comes as tensors."""
        current = self._call(lambda engine: engine.weights.checkpoint)
        return TensorWriter(current, self._copies / update_id)

    def _switch(self, weights: Weights | None) -> None:
        if self._staged != _id_of(weights):  # No request can use the present weights again.
            self._free(FreeMemory(SLEEP_PARTS, drops_weights=True), SLEEP_PARTS)
            self.stage(weights)
        self._wait_until_empty()
        self._call(lambda engine: engine.switch_weights(weights), slow=True)
        previous = self.current
        self.current = weights
        self._is_loaded = True
        self._lacks_graphs = self._loop.worker_info.backend == "cuda"
        self._discard(None if previous == weights else previous)

    def _free(self, command: FreeMemory | MakeRoom, parts: Collection[str]) -> None:
        self._wait_until_empty()
        self._call(lambda engine: engine.free_memory(command), slow=True)
        self._follower_outcomes()  # They have freed theirs once they reply.
        self._freed.update(parts)
        self._lacks_graphs = self._loop.worker_info.backend == "cuda"
        if isinstance(command, FreeMemory) and command.drops_weights:
            self._is_loaded = False

    def _discard(self, weights: Weights | None) -> None:
        copy = str(self._copies / weights.id) if weights else None
        self._staged = None
        self._call(lambda engine: engine.on_all_ranks(DiscardWeights(copy)))

    def _run(self, command: WeightsCommand) -> list[Outcome]:
        """Run a command that starts some work, and return every rank's outcome of that."""
        own = self._call(lambda engine: engine.on_all_ranks(command)).result()
        return [own, *self._follower_outcomes()]

    def _follower_outcomes(self) -> list[Outcome]:
        replies = self._call(UpdatableEngine.follower_outcomes)
        return replies.result() if replies else []

    def _wait_until_empty(self) -> None:
        while not self._call(_is_empty):
            time.sleep(_POLL_S)

    def _call(self, function: Callable[[UpdatableEngine], Result], slow: bool = False) -> Result:
        return self._loop.execute(_Call(function), slow).result()


def _id_of(weights: Weights | None) -> str:
    return weights.id if weights else ""


def _is_empty(engine: Engine) -> bool:
    """Whether no step can run. A cancelled request is idle, but may still be in a step's plan."""
    load = engine.load()
    return engine.idle and not (load.running or load.waiting)

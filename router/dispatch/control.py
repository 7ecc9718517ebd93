"""Pauses a model's workers, puts them to sleep and updates their weights, as one fleet.

A change is first written to the store that all routers share, and then sent to the workers. Every
router passes the latest state on to any worker that lacks it, and sends that worker no request
meanwhile. So a change reaches the workers that start later, even if its own router has died.
"""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from hashlib import sha256
from typing import Any, TypeVar
from uuid import uuid4

import msgspec

from ...configs.settings import ModelSettings
from ...workers.common.protocol.control import (
    SLEEP_PARTS,
    ControlState,
    PauseMode,
    TensorInfo,
    TransferGroup,
    Weights,
    source_of,
)
from ...workers.common.protocol.errors import InvalidRequest, RequestError, Unavailable
from ...workers.common.protocol.messages import (
    Abort,
    Command,
    DiscardUpdate,
    FinishTransfer,
    JoinTrainer,
    MoveTo,
    ReceiveTensors,
    StageUpdate,
    StartTransfer,
    TaskResult,
)
from ..frontend.lora.table import LocalStore, Store
from .connection import GeneratorConnection

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

FORMAT = 1  # of the stored states
_KEPT_STATES = 64
_RETRY_S = 1.0


class _Stored(msgspec.Struct):
    version: int
    state: msgspec.Raw


class StateLog:
    """One model's latest states in a shared store. Every method may block."""

    def __init__(self, store: Store, first: ControlState) -> None:
        self.store = store
        self.first = first  # the state before any change, which is the one that a worker starts in
        self._prefix = sha256(first.source.encode()).hexdigest()[:16] + "/"

    def latest(self) -> ControlState:
        names = [name for name in self.store.names() if name.startswith(self._prefix)]
        data = self.store.get(max(names)) if names else None
        if data is None:
            return self.first
        stored = msgspec.json.decode(data, type=_Stored)
        if stored.version != FORMAT:
            raise RequestError("A newer prefixserve has stored this model's training state.")
        return msgspec.json.decode(stored.state, type=ControlState)

    def change(self, **changes: Any) -> ControlState:
        """Store the latest state with these changes. Of two routers that race, one tries again."""
        while True:
            latest = self.latest()
            state = replace(latest, serial=latest.serial + 1, **changes)
            data = msgspec.json.encode({"version": FORMAT, "state": state})
            if self.store.put(self._name(state.serial), data, False):
                self.store.delete(self._name(state.serial - _KEPT_STATES))
                return state

    def _name(self, serial: int) -> str:
        return f"{self._prefix}{serial:020}"


class FleetControl:
    """One router's control over the workers of one model.

    `workers` returns their links. `on_change` is called when more of them may take requests.
    """

    def __init__(
        self,
        model: ModelSettings,
        workers: Callable[[], list[GeneratorConnection]],
        on_change: Callable[[], None],
    ) -> None:
        self.model = model
        self.state = ControlState(source_of(model.model, model.revision))
        self.within_budget = False  # whether an update must never hold the weights twice
        self.new_update_id: Callable[[], str] = lambda: uuid4().hex  # It may block.
        self._workers = workers
        self._on_change = on_change
        self._log = StateLog(LocalStore(), self.state)
        self._is_shared = False
        self._unchecked: set[str] = set()  # workers that joined after the store was last read
        self._results: dict[tuple[str, str], asyncio.Future[TaskResult | None]] = {}
        self._progress = asyncio.Event()
        self._tasks: set[asyncio.Task] = set()
        self._updating = asyncio.Lock()

    @property
    def has_workers(self) -> bool:
        return bool(self._workers())

    def use_store(self, store: Store, added_at: float = 0.0) -> None:
        """Share the state with other routers. Call this before any worker joins.

        Serials count from `added_at`, when the model was deployed, in milliseconds. A rolling
        deploy's routers meet workers in a state from the last deploy's store, which thus gives way.
        """
        self.state = replace(self.state, serial=int(added_at * 1000))
        self._log = StateLog(store, self.state)
        self._is_shared = True

    def is_behind(self, worker: GeneratorConnection) -> bool:
        """Whether a worker may have yet to hear of the latest state."""
        return self._governs(worker) and (self._lacks_state(worker) or worker.id in self._unchecked)

    def allows(self, worker: GeneratorConnection) -> bool:
        """Whether a request that is sent to this worker will run in the latest state."""
        return not (self.is_behind(worker) or (worker.control and worker.control.error))

    def on_joined(self, worker: GeneratorConnection) -> None:
        if self._is_shared:
            self._unchecked.add(worker.id)
            self._spawn(self._check(worker.id))

    def on_status(self, worker: GeneratorConnection) -> None:
        """Learn a later state from a worker, or tell it of one."""
        assert worker.control
        self._adopt(worker.control.state)
        self._tell(worker)
        self._progress.set()

    def on_result(self, worker: GeneratorConnection, result: TaskResult) -> None:
        if waiting := self._results.pop((worker.id, result.request_id), None):
            waiting.set_result(result)

    def on_lost(self, worker: GeneratorConnection) -> None:
        for key in [key for key in self._results if key[0] == worker.id]:
            self._results.pop(key).set_result(None)
        self._progress.set()

    async def latest(self) -> ControlState:
        """Read the store, and return the latest state."""
        self._adopt(await asyncio.to_thread(self._log.latest))
        return self.state

    async def pause(self, mode: PauseMode) -> None:
        await self._change(paused=True, mode=mode)

    async def resume(self) -> None:
        await self._change(paused=False)

    async def sleep(self, level: int, mode: PauseMode) -> None:
        await self._change(sleep_level=level, asleep=SLEEP_PARTS, mode=mode)

    async def wake_up(self, parts: Sequence[str]) -> None:
        state = await self.latest()
        asleep = [part for part in state.asleep if part not in parts] if state.sleep_level else []
        await self._change(asleep=tuple(asleep))
        self._check_loaded()

    async def abort(self, client_ids: Sequence[str] | None) -> int:
        """End the requests with these ids, or all requests. Return how many there were."""
        counts = await self._ask(self._workers(), Abort(uuid4().hex, client_ids))
        return sum(map(int, counts))

    async def update_weights(self, folder: str, name: str) -> None:
        """Move every worker to the weights in a folder. If one cannot load them, none moves."""
        weights = Weights(await asyncio.to_thread(self.new_update_id), folder, name=name)
        await asyncio.shield(self._spawn(self._update(weights)))

    async def join_trainer(self, group: TransferGroup) -> None:
        """Have one worker join a trainer's group. The others will read the files that it writes."""
        ready = [worker for worker in self._governed() if not worker.draining]
        if not ready:
            raise self._no_worker()
        receiver = min(ready, key=lambda worker: worker.id)
        await asyncio.to_thread(self._log.store.put, "receiver", receiver.id.encode(), True)
        await self._ask_receiver(JoinTrainer(uuid4().hex, group))

    async def start_transfer(self) -> None:
        await self._ask_receiver(StartTransfer(await asyncio.to_thread(self.new_update_id)))

    async def receive_tensors(self, tensors: Sequence[TensorInfo]) -> None:
        await self._ask_receiver(ReceiveTensors(uuid4().hex, tensors))

    async def finish_transfer(self, name: str) -> None:
        """Move every worker to the weights that have been received."""

        async def finish() -> None:
            update_id = await self._ask_receiver(FinishTransfer(uuid4().hex))
            await self._update(Weights(update_id, name=name))

        await asyncio.shield(self._spawn(finish()))

    async def _update(self, weights: Weights) -> None:
        async with self._updating:
            workers = self._governed()
            try:
                stage = StageUpdate(uuid4().hex, weights, self.within_budget)
                digests = set(await self._ask(workers, stage))
                if not digests:
                    raise self._no_worker()
                if len(digests) > 1:
                    raise InvalidRequest("The workers have read different files from that folder.")
                await self._change(weights=replace(weights, digest=digests.pop()))
            except Exception:
                await self._ask(workers, DiscardUpdate(uuid4().hex, weights))
                raise
            self._check_loaded()

    async def _change(self, **changes: Any) -> None:
        """Store a new state, and wait until every worker has reached it or a later one."""
        state = await asyncio.to_thread(self._log.change, **changes)
        self._adopt(state)
        while any(self._is_moving(worker, state) for worker in self._governed()):
            self._progress.clear()
            await self._progress.wait()

    def _check_loaded(self) -> None:
        for worker in self._governed():
            if worker.control and worker.control.error:
                raise Unavailable(
                    f"Worker {worker.id} takes no requests, since it could not load the weights: "
                    f"{worker.control.error}. Call /wake_up or update them again."
                )

    def _is_moving(self, worker: GeneratorConnection, state: ControlState) -> bool:
        assert worker.control
        return worker.control.state.serial < state.serial or not worker.control.settled

    def _governed(self) -> list[GeneratorConnection]:
        """Return this model's workers, without those that a rolling deploy gave another model."""
        return list(filter(self._governs, self._workers()))

    def _governs(self, worker: GeneratorConnection) -> bool:
        return worker.control is not None and worker.control.state.source == self.state.source

    def _lacks_state(self, worker: GeneratorConnection) -> bool:
        """Whether a worker is in an earlier state. One that was never moved is in the first."""
        assert worker.control
        return (worker.control.state.serial or self._log.first.serial) < self.state.serial

    def _adopt(self, state: ControlState) -> None:
        if state.source == self.state.source and state.serial > self.state.serial:
            self.state = state
            for worker in self._workers():
                self._tell(worker)

    def _tell(self, worker: GeneratorConnection) -> None:
        if self._governs(worker) and self._lacks_state(worker):
            worker.send(MoveTo("", self.state))

    async def _check(self, worker_id: str) -> None:
        """Let a new worker take requests once the store has been read."""
        while worker_id in self._unchecked:
            try:
                await self.latest()
            except Exception as error:
                logger.error("The training state of %s is unreadable: %s", self.model.name, error)
                if any(worker.id == worker_id for worker in self._workers()):
                    await asyncio.sleep(_RETRY_S)
                    continue
            self._unchecked.discard(worker_id)
        self._on_change()

    async def _ask_receiver(self, task: Command) -> str:
        receiver_id = await asyncio.to_thread(self._log.store.get, "receiver")
        receivers = [worker for worker in self._workers() if worker.id.encode() == receiver_id]
        if not (results := await self._ask(receivers, task)):
            # This is no 503, because clients repeat those and the trainer has already sent.
            raise InvalidRequest(
                "No worker is connected to a trainer; call /init_weight_transfer_engine."
            )
        return results[0]

    async def _ask(self, workers: Sequence[GeneratorConnection], task: Command) -> list[str]:
        """Return the results of the workers that are not lost, or raise the first one's error."""
        waits = []
        for worker in workers:
            if worker in self._workers():
                waits.append(asyncio.get_running_loop().create_future())
                self._results[worker.id, task.request_id] = waits[-1]
                worker.send(task)
        results = [result for result in await asyncio.shield(asyncio.gather(*waits)) if result]
        for result in results:
            if result.error:
                raise result.error
        return [result.value for result in results]

    def _spawn(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _no_worker(self) -> Unavailable:
        return Unavailable(f"{self.model.name!r} has no worker that could take the weights.")

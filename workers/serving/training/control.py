"""Brings a worker to the state that its routers send, and runs their weight update tasks."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from ...common.protocol.control import ControlState, ControlStatus, TensorInfo, Weights
from ...common.protocol.messages import (
    DiscardUpdate,
    FinishTransfer,
    JoinTrainer,
    ReceiveTensors,
    StageUpdate,
    StartTransfer,
    UpdateTask,
)
from ...common.protocol.worker_info import WorkerInfo
from ...engine.loop import EngineLoop
from ...models.checkpoint import ModelError

# These import torch, which the process that builds the application must not load.
if TYPE_CHECKING:
    from ...models.loading.updates import TensorWriter
    from .tensor_receiver import TensorReceiver
    from .weight_updates import WeightUpdates

logger = logging.getLogger(__name__)

_POLL_S = 0.002
_LINK_POLL_S = 0.1


class ControlledWorker(Protocol):
    """What the control needs of the worker's link server."""

    def unfinished_requests(self) -> list[str]:
        """Return the ids of all its requests."""

    def started_requests(self) -> list[str]:
        """Return the ids of the unfinished requests that are not being held back."""

    def give_back(self, request_ids: Sequence[str], aborted: bool) -> None:
        """Stop requests. Their routers end them if they are `aborted`, or else send them again."""

    def announce(self) -> None:
        """Send every router `WorkerControl.status`."""


class WorkerControl:
    """Holds new requests back while the worker is paused, asleep or changing its weights.

    The engine is empty whenever its weights change, so one attempt never uses two versions.
    """

    def __init__(
        self, worker: ControlledWorker, loop: EngineLoop, worker_info: WorkerInfo, copies: Path
    ) -> None:
        self.open = asyncio.Event()  # set while requests may start
        self.open.set()
        self._worker = worker
        self._loop = loop
        self._copies = copies
        self._worker_info = worker_info
        self._state = ControlState(worker_info.source)
        self._moving: asyncio.Task | None = None
        self._error: str | None = None
        # An update that cannot be staged beside running requests, until it is stored or given up.
        self._exclusive: StageUpdate | None = None
        self._watching: asyncio.Task | None = None  # the link of that update's router
        self._receiver: TensorReceiver | None = None
        self._writer: TensorWriter | None = None  # of the transfer in progress
        self._transfer_lock = asyncio.Lock()

    @property
    def status(self) -> ControlStatus:
        error = self._error if self.has_failed else None
        return ControlStatus(self._state, self._worker_info, not self._moving, error)

    @property
    def has_failed(self) -> bool:
        return bool(self._error) and not self._moving

    def move_to(self, state: ControlState) -> None:
        """Start to move to a state, unless the worker knows a later one."""
        if state.source == self._state.source and state.serial > self._state.serial:
            self._state = state
            if self._exclusive and self._exclusive.weights.id == state.weights_id:
                self._exclusive = None
            self._start_moving()

    async def run(self, task: UpdateTask, is_linked: Callable[[], bool]) -> str:
        """Carry out one step of a weight update, and return its result.

        `is_linked` tells whether the router that sent the task is still there.
        """
        if isinstance(task, StageUpdate):
            if task.within_budget or await asyncio.to_thread(lambda: self._updates.loads_alone()):
                return await self._stage_alone(task, is_linked)
            return await asyncio.to_thread(lambda: self._updates.stage(task.weights))
        if isinstance(task, DiscardUpdate):
            await self._discard(task.weights)
            return ""
        async with self._transfer_lock:
            try:
                return await asyncio.to_thread(self._transfer, task)
            except Exception:
                self._drop_transfer()  # Half of a transfer must never be finished.
                raise

    @cached_property
    def _updates(self) -> "WeightUpdates":
        from .weight_updates import WeightUpdates

        return WeightUpdates(self._loop, self._copies)

    async def _stage_alone(self, task: StageUpdate, is_linked: Callable[[], bool]) -> str:
        """Stage weights in an empty engine. Requests wait until the update is stored or fails."""

        async def give_up_if_abandoned() -> None:
            while self._exclusive is task and is_linked():
                await asyncio.sleep(_LINK_POLL_S)
            if self._exclusive is task:
                await self._discard(task.weights, keep_files=True)  # It may have been stored.

        self._exclusive = task
        await asyncio.shield(self._start_moving())
        try:
            return await asyncio.to_thread(self._updates.stage, task.weights)
        finally:
            self._watching = asyncio.create_task(give_up_if_abandoned())

    async def _discard(self, weights: Weights, keep_files: bool = False) -> None:
        await asyncio.to_thread(lambda: self._updates.discard(None if keep_files else weights))
        if self._exclusive and self._exclusive.weights.id == weights.id:
            self._exclusive = None
            await asyncio.shield(self._start_moving())

    def _start_moving(self) -> asyncio.Task:
        self.open.clear()
        self._moving = moving = self._moving or asyncio.create_task(self._move())
        self._worker.announce()
        return moving

    async def _move(self) -> None:
        goal = None
        while goal != (self._state, self._exclusive):
            goal = self._state, self._exclusive
            self._error = None
            try:
                await self._reach(*goal)
            except Exception as error:
                self._error = str(error) or repr(error)
                logger.error("This worker takes no requests until the next update: %s", error)
        self._moving = None
        self._worker.announce()
        if self._error:
            self._worker.give_back(self._worker.unfinished_requests(), aborted=False)
        elif not (self._state.holds_requests or self._exclusive):
            self.open.set()

    async def _reach(self, state: ControlState, exclusive: StageUpdate | None) -> None:
        """Move to `state`. This returns early if the goal changes while requests finish."""
        worker = self._worker
        updates = self._updates
        if state.holds_requests and state.mode != "wait":
            worker.give_back(worker.started_requests(), aborted=state.mode == "abort")
        must_be_empty = state.holds_requests or exclusive or updates.current != state.weights
        while must_be_empty and worker.started_requests():
            await asyncio.sleep(_POLL_S)
            if state is not self._state or exclusive is not self._exclusive:
                return
        if exclusive:
            await asyncio.to_thread(updates.make_room, exclusive.within_budget)
        else:
            await asyncio.to_thread(updates.move_to, state.weights, state.sleep_level, state.asleep)
            self._worker_info = self._loop.worker_info

    def _transfer(self, task: UpdateTask) -> str:
        from .tensor_receiver import TensorReceiver

        if isinstance(task, JoinTrainer):
            self._drop_transfer()
            self._receiver = None
            self._receiver = TensorReceiver(task.group)
        elif self._receiver is None:
            raise ModelError("no trainer is connected; call /init_weight_transfer_engine")
        elif isinstance(task, StartTransfer):
            self._drop_transfer()
            self._writer = self._updates.tensor_writer(task.request_id)
        elif isinstance(task, ReceiveTensors):
            self._receive(self._receiver, task.tensors)
        elif isinstance(task, FinishTransfer):
            writer = self._open_writer()
            writer.finish()
            self._writer = None
            return writer.folder.name
        return ""

    def _receive(self, receiver: "TensorReceiver", tensors: Sequence[TensorInfo]) -> None:
        arriving = receiver.receive(tensors)
        try:
            self._open_writer().add_all(arriving)
        finally:
            for _ in arriving:  # The trainer would wait for ever if the rest were not taken.
                pass

    def _open_writer(self) -> "TensorWriter":
        if self._writer is None:
            raise ModelError("no update is in progress, or it failed; call /start_weight_update")
        return self._writer

    def _drop_transfer(self) -> None:
        if self._writer:
            self._writer.discard()
            self._writer = None

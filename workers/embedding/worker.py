"""Serves concurrent requests from one model. Its state belongs to the event loop."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import torch

from ...configs.encoder import EncoderSettings
from ...kernels.choice import load_kernels
from ..common.executors import TEXT_EXECUTOR
from ..common.protocol.encoding import Encoded, EncoderRequest, ForwardPass, TokenizeRequest
from ..common.protocol.errors import RequestError
from ..models.checkpoint import Checkpoint
from ..models.encoders.families import family_of
from ..models.loading.safetensors import SafetensorsFiles
from .batcher import Batcher, Pick, QueuedRequest
from .inputs import Item
from .model import EncoderModel

logger = logging.getLogger(__name__)

# A CPU is at full speed once a pass outgrows its weights' cost; beyond that, latency only grows.
_CPU_STREAMS = 2
_GPU_STREAMS = 32
_MOST_FAILURES = 3
_TIMED_TOKENS = 64  # of the input that gives the first measure of the model's speed
_ATTENTION_TOKENS = 4096  # in an input of this length, attention about doubles a token's cost
_UNREPORTED_PASSES = 10_000
_INLINE_SIZE = 4096  # so small a request must not queue for a thread behind large ones


@dataclass
class _Waiter:
    items: list[Item]
    done: asyncio.Future[None]
    rows: list[np.ndarray] = field(default_factory=list)  # its items are run in order


class EncoderWorker:
    def __init__(self, settings: EncoderSettings) -> None:
        checkpoint = Checkpoint.of(settings)
        family_of(checkpoint)  # names what it refuses, before any weights are opened
        self.version = checkpoint.version  # before the weights, so that a change to them is noticed
        dtype = SafetensorsFiles(checkpoint).weight_dtype(settings.dtype)
        threads = settings.threads
        kernels = load_kernels(settings.device, dtype, threads or torch.get_num_threads())
        default = _CPU_STREAMS if kernels.device.type == "cpu" else _GPU_STREAMS
        self._batcher = Batcher(
            settings.max_length, settings.streams_per_batch or default, settings.max_waiting_tokens
        )
        self.model = EncoderModel(
            checkpoint,
            kernels,
            self._batcher.capacity_tokens,
            settings.truncate,
            settings.max_context_tokens,
        )
        checkpoint.check_unchanged()
        self.backend = kernels.name
        self._passes: deque[ForwardPass] = deque(maxlen=_UNREPORTED_PASSES)
        self._thread = ThreadPoolExecutor(1, "encoder")
        self._waiters: dict[QueuedRequest, _Waiter] = {}
        self._draining: asyncio.Task[None] | None = None
        self._pass_began: float | None = None
        self._largest_work = self._seconds_per_work = 0.0  # as the largest pass so far measured it
        self._expected_s = 0.0  # of the pass that is running
        self._failures = 0  # in a row
        self._thread.submit(self._warm_up).result()

    @property
    def requests(self) -> int:
        return len(self._waiters)

    @property
    def waiting_tokens(self) -> int:
        return self._batcher.waiting_tokens

    @property
    def busy(self) -> bool:
        return self._pass_began is not None

    def healthy(self, stall_timeout_s: float) -> bool:
        """False if a pass is stuck at one layer, or passes keep failing, as after a GPU fault.

        An input cannot be split, so a layer may always take as long as its whole pass should.
        """
        if self._failures >= _MOST_FAILURES:
            return False
        if self._pass_began is None:
            return True
        progress_at = max(self._pass_began, self.model.encoder.progress_at)
        return time.monotonic() - progress_at < max(stall_timeout_s, self._expected_s)

    def close(self, wait: bool) -> None:
        self._thread.shutdown(wait)

    async def encode(
        self, request: EncoderRequest, on_queued: Callable[[], None] = lambda: None
    ) -> Encoded:
        """Cancelling it drops the inputs that have not run."""
        if isinstance(request, TokenizeRequest):
            return await TEXT_EXECUTOR.run(request.tenant.id, self.model.reader.tokenize, request)
        if request.size <= _INLINE_SIZE:
            items = self.model.read(request)
        else:
            items = await TEXT_EXECUTOR.run(request.tenant.id, self.model.read, request)
        lengths = [len(item.token_ids) for item in items]
        queued = self._batcher.add(lengths, request.tenant)
        waiter = self._waiters[queued] = _Waiter(items, asyncio.get_running_loop().create_future())
        if self._draining is None or self._draining.done():
            self._draining = asyncio.create_task(self._drain())
        try:
            on_queued()
            await waiter.done
        finally:
            self._batcher.remove(queued)
            del self._waiters[queued]
        rows = self.model.finish(request, np.stack(waiter.rows))
        passes = [self._passes.popleft() for _ in range(len(self._passes))]
        return Encoded(rows, sum(lengths), passes, [item.token_ids for item in items])

    def _warm_up(self) -> None:
        """Kernels compile now, and a model that they cannot run fails before it takes traffic."""
        if self.backend == "cpu" and torch.get_num_threads() > 1:
            torch.set_num_threads(1)  # after pooling, torch's would spin on the kernels' cores
        self.model.run([Item([0, 0], 2)])
        tokens = min(_TIMED_TOKENS, self.model.recipe.max_tokens)
        self._timed_pass([Item([0] * tokens, tokens)])

    def _timed_pass(self, items: list[Item]) -> np.ndarray:
        lengths = [len(item.token_ids) for item in items]
        work = sum(length * (1 + length / _ATTENTION_TOKENS) for length in lengths)
        self._expected_s = work * self._seconds_per_work
        began = time.monotonic()
        rows = self.model.run(items)
        if work >= self._largest_work:
            self._largest_work = work
            self._seconds_per_work = (time.monotonic() - began) / work
        return rows

    async def _drain(self) -> None:
        """Never waits for a batch to fill: requests gather while the previous pass runs."""
        while batch := self._batcher.next_batch():
            await self._run(batch)

    async def _run(self, batch: list[Pick]) -> None:
        waiters = [self._waiters[queued] for queued, _ in batch]
        items = [waiter.items[pick.item] for waiter, pick in zip(waiters, batch, strict=True)]
        self._pass_began = began = time.monotonic()
        try:
            rows = await asyncio.wrap_future(self._thread.submit(self._timed_pass, items))
        except Exception as error:
            logger.exception("A forward pass failed")
            self._failures += 1
            for waiter in waiters:
                if not waiter.done.done():
                    waiter.done.set_exception(RequestError(f"The encoder failed: {error!r}"))
            return
        finally:
            self._pass_began = None
        self._failures = 0
        for waiter, row in zip(waiters, rows, strict=True):
            waiter.rows.append(row)
            if len(waiter.rows) == len(waiter.items) and not waiter.done.done():
                waiter.done.set_result(None)
        tokens = sum(len(item.token_ids) for item in items)
        fill = min(1.0, tokens / self._batcher.capacity_tokens)
        self._passes.append(ForwardPass(fill, time.monotonic() - began))

"""The worker that batches the concurrent requests for one encoder."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import torch

from ...configs.encoder import EncoderSettings
from ...kernels.choice import leave_cores_to, load_kernels
from ...kernels.interface import Kernels
from ..common.executors import TEXT_EXECUTOR
from ..common.protocol.encoding import (
    EmbedRequest,
    Encoded,
    EncoderRequest,
    ForwardPass,
    TokenizeRequest,
)
from ..common.protocol.errors import RequestError
from ..models.checkpoint import Checkpoint
from ..models.encoders.families import family_of
from ..models.loading.safetensors import SafetensorsFiles
from .batcher import BatchEntry, Batcher, QueuedRequest
from .inputs import EncoderInput
from .model import EncoderModel, OutputSpec, Rows

logger = logging.getLogger(__name__)

# The default size of a batch, in streams of `max_length` tokens. A CPU is at full speed once a pass
# computes for longer than it takes to read the weights, and a larger batch only adds latency.
_CPU_STREAMS = 2
_GPU_STREAMS = 32
_MAX_FAILURES = 3  # failed passes in a row, after which the worker is unhealthy
_TIMED_TOKENS = 64  # the length of the input that first measures the model's speed
_ATTENTION_TOKENS = 4096  # in an input of this length, attention about doubles a token's cost
_UNREPORTED_PASSES = 10_000  # how many passes' statistics may wait for a response to carry them
# A request up to this size is tokenized on the event loop, so that it never queues for a thread
# behind large ones.
_INLINE_SIZE = 4096


@dataclass
class _PendingRequest:
    """A request's inputs, and the rows that have been computed for them so far."""

    items: list[EncoderInput]
    output: OutputSpec
    done: asyncio.Future[None]
    rows: list[Rows] = field(default_factory=list)  # in the order of `items`


class EncoderWorker:
    """Queues requests, and runs their inputs in shared batches on one thread.

    Its queues belong to the event loop, so call it only from there.
    """

    def __init__(
        self,
        settings: EncoderSettings,
        check_kernels: Callable[[Kernels, Checkpoint], None] | None = None,
    ) -> None:
        checkpoint = Checkpoint.of(settings)
        family_of(checkpoint)  # refuses an unsupported model before any weights are opened
        self.version = checkpoint.version  # taken before loading, so that a later change is noticed
        dtype = SafetensorsFiles(checkpoint).weight_dtype(settings.dtype)
        threads = settings.threads or torch.get_num_threads()
        # Users store an encoder's vectors, so it rounds its matmuls' inputs only when asked to.
        cpu_products = "float32" if settings.cpu_products == "auto" else settings.cpu_products
        kernels = load_kernels(settings.device, dtype, threads, cpu_products)
        if check_kernels:
            check_kernels(kernels, checkpoint)
        default_streams = _CPU_STREAMS if kernels.device.type == "cpu" else _GPU_STREAMS
        self._batcher = Batcher(
            settings.max_length,
            settings.streams_per_batch or default_streams,
            settings.max_waiting_tokens,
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
        self._pending: dict[QueuedRequest, _PendingRequest] = {}
        self._batch_task: asyncio.Task[None] | None = None
        self._pass_started_at: float | None = None
        # The largest pass so far gives the speed from which a pass's duration is predicted.
        self._largest_work = 0.0
        self._seconds_per_work = 0.0
        self._expected_s = 0.0  # the predicted duration of the running pass
        self._failures = 0  # consecutive failed passes
        self._thread.submit(self._warm_up).result()

    @property
    def requests(self) -> int:
        return len(self._pending)

    @property
    def waiting_tokens(self) -> int:
        return self._batcher.waiting_tokens

    @property
    def busy(self) -> bool:
        return self._pass_started_at is not None

    def healthy(self, stall_timeout_s: float) -> bool:
        """Return False if a pass is stuck in one layer, or passes keep failing as after a GPU
        fault.

        A long input cannot be split, so one layer may always take as long as its whole pass is
        predicted to take.
        """
        if self._failures >= _MAX_FAILURES:
            return False
        if self._pass_started_at is None:
            return True
        progress_at = max(self._pass_started_at, self.model.encoder.progress_at)
        return time.monotonic() - progress_at < max(stall_timeout_s, self._expected_s)

    def close(self, wait: bool) -> None:
        self._thread.shutdown(wait)

    async def encode(
        self, request: EncoderRequest, on_queued: Callable[[], None] = lambda: None
    ) -> Encoded:
        """Answer one request. Cancelling this call drops the inputs that have not yet run.

        `on_queued` is called once the request has been tokenized and admitted.
        """
        if isinstance(request, TokenizeRequest):
            return await TEXT_EXECUTOR.run(request.tenant.id, self.model.reader.tokenize, request)
        output = self.model.output_for(request)
        # A chat's size does not tell how long its template takes.
        if request.size <= _INLINE_SIZE and not (
            isinstance(request, EmbedRequest) and request.chat
        ):
            items = self.model.read(request)
        else:
            items = await TEXT_EXECUTOR.run(request.tenant.id, self.model.read, request)
        lengths = [len(item.token_ids) for item in items]
        queued = self._batcher.add(lengths, request.tenant)
        pending = self._pending[queued] = _PendingRequest(
            items, output, asyncio.get_running_loop().create_future()
        )
        if self._batch_task is None or self._batch_task.done():
            self._batch_task = asyncio.create_task(self._run_batches())
        try:
            on_queued()
            await pending.done
        finally:
            self._batcher.remove(queued)
            del self._pending[queued]
        if output.per_token:  # such an answer can be large
            rows = await TEXT_EXECUTOR.run(
                request.tenant.id, self.model.finish, request, pending.rows
            )
        else:
            rows = self.model.finish(request, pending.rows)
        passes = [self._passes.popleft() for _ in range(len(self._passes))]
        return Encoded(
            rows,
            sum(lengths),
            passes,
            [item.token_ids for item in items],
            labels=self.model.recipe.labels,
            lengths=lengths if output.per_token else (),
        )

    def _warm_up(self) -> None:
        """Run two small passes, to compile the kernels and to measure their speed.

        A model that the kernels cannot run thus fails before it takes traffic.
        """
        leave_cores_to(self.backend)  # Torch only pools here.
        self.model.run([EncoderInput([0, 0], 2)])
        tokens = min(_TIMED_TOKENS, self.model.recipe.max_tokens)
        self._timed_pass([EncoderInput([0] * tokens, tokens)])

    def _timed_pass(
        self, items: list[EncoderInput], outputs: Sequence[OutputSpec] = ()
    ) -> list[Rows]:
        """Run a forward pass, predicting its duration beforehand and measuring it afterwards."""
        lengths = [len(item.token_ids) for item in items]
        work = sum(length * (1 + length / _ATTENTION_TOKENS) for length in lengths)
        self._expected_s = work * self._seconds_per_work
        started_at = time.monotonic()
        rows = self.model.run(items, outputs)
        if work >= self._largest_work:
            self._largest_work = work
            self._seconds_per_work = (time.monotonic() - started_at) / work
        return rows

    async def _run_batches(self) -> None:
        """Run batches until nothing waits.

        This never waits for a batch to fill: requests gather while the previous pass runs.
        """
        while batch := self._batcher.next_batch():
            await self._run_batch(batch)

    async def _run_batch(self, batch: list[BatchEntry]) -> None:
        requests = [self._pending[queued] for queued, _ in batch]
        items = [pending.items[entry.item] for pending, entry in zip(requests, batch, strict=True)]
        outputs = [pending.output for pending in requests]
        self._pass_started_at = started_at = time.monotonic()
        try:
            rows = await asyncio.wrap_future(self._thread.submit(self._timed_pass, items, outputs))
        except Exception as error:
            logger.exception("A forward pass failed")
            self._failures += 1
            for pending in requests:
                if not pending.done.done():
                    pending.done.set_exception(RequestError(f"The encoder failed: {error!r}"))
            return
        finally:
            self._pass_started_at = None
        self._failures = 0
        for pending, row in zip(requests, rows, strict=True):
            pending.rows.append(row)
            if len(pending.rows) == len(pending.items) and not pending.done.done():
                pending.done.set_result(None)
        tokens = sum(len(item.token_ids) for item in items)
        fill = min(1.0, tokens / self._batcher.capacity_tokens)
        self._passes.append(ForwardPass(fill, time.monotonic() - started_at))

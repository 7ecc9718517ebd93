"""Decides which inputs of the waiting requests make up the next forward pass."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from ..common.fairness import ServiceAccount, tokens_served_meanwhile
from ..common.protocol.errors import Overloaded
from ..common.protocol.requests import Tenant
from .packing import Streams

_DEFAULT_TENANT = Tenant()


@dataclass(eq=False, slots=True)
class QueuedRequest:
    """A waiting request: its inputs' lengths, and how many are already in batches."""

    lengths: Sequence[int]
    tokens_left: int  # in the inputs that are not yet in a batch
    turn_tokens_left: int  # how many it may add to batches before the next request's turn
    tenant: str
    next_input: int = 0


@dataclass(eq=False, slots=True)
class _TenantQueue(ServiceAccount):
    """One tenant's requests in the order of their turns, and the service that it has had."""

    requests: deque[QueuedRequest] = field(default_factory=deque)

    def tokens(self) -> int:
        """Return how many of the tenant's tokens are waiting."""
        return sum(queued.tokens_left for queued in self.requests)


class BatchEntry(NamedTuple):
    """One input of a batch: its request, and its index within that request."""

    queued: QueuedRequest
    item: int


class Batcher:
    """Fills each batch by weighted fair queueing between tenants.

    The tenant that has had the least service for its weight goes next. Its requests take turns of
    `max_length` tokens, so a huge request delays no other by much.
    """

    def __init__(self, max_length: int, streams: int, max_waiting_tokens: int) -> None:
        self._max_length = max_length
        self._streams = streams
        self._max_waiting_tokens = max_waiting_tokens
        self._queues: dict[str, _TenantQueue] = {}

    @property
    def capacity_tokens(self) -> int:
        """The most tokens in a batch. Only a single input that is longer makes a larger batch."""
        return self._max_length * self._streams

    @property
    def waiting_tokens(self) -> int:
        return sum(queue.tokens() for queue in self._queues.values())

    def add(self, lengths: Sequence[int], tenant: Tenant = _DEFAULT_TENANT) -> QueuedRequest:
        """Queue a request whose inputs have these lengths.

        Raises `Overloaded` if more than `max_waiting_tokens` of others would run before it ends.
        """
        tokens = sum(lengths)
        least_service = min((queue.service for queue in self._queues.values()), default=0.0)
        tenant_queue = self._queues.get(tenant.id) or _TenantQueue(tenant.weight, least_service)
        # A tenant's requests take equal turns, so each runs at most as many tokens as this one.
        tokens_ahead = sum(min(queued.tokens_left, tokens) for queued in tenant_queue.requests)
        others = [
            (queue.tokens(), queue.weight)
            for queue in self._queues.values()
            if queue is not tenant_queue
        ]
        tokens_ahead += round(tokens_served_meanwhile(tokens_ahead + tokens, tenant.weight, others))
        if tokens_ahead > self._max_waiting_tokens:
            raise Overloaded(
                f"This request would wait for {tokens_ahead} tokens of others, and the limit is "
                f"{self._max_waiting_tokens}. Try again later."
            )
        queued = QueuedRequest(lengths, tokens, self._max_length, tenant.id)
        self._queues[tenant.id] = tenant_queue
        tenant_queue.weight = tenant.weight
        tenant_queue.requests.append(queued)
        return queued

    def remove(self, queued: QueuedRequest) -> None:
        """Drop the inputs of `queued` that are not yet in a batch."""
        if queued.tokens_left:
            queued.tokens_left = 0
            self._queues[queued.tenant].requests.remove(queued)
            self._drop_empty_queues()

    def next_batch(self) -> list[BatchEntry]:
        """Take as many waiting inputs as fit. The batch is empty only when nothing waits."""
        streams = Streams(self._max_length, self._streams)
        batch: list[BatchEntry] = []
        passed_over: list[QueuedRequest] = []
        active_queues = list(self._queues.values())
        while active_queues:
            queue = min(active_queues, key=attrgetter("service"))
            queued = queue.requests.popleft()
            tokens_before = queued.tokens_left
            fitted = self._take_turn(queued, streams, batch)
            queue.charge(tokens_before - queued.tokens_left)
            if not fitted:
                passed_over.append(queued)
            elif queued.tokens_left:
                queued.turn_tokens_left = self._max_length
                queue.requests.append(queued)
            # When other tenants wait, a tenant stops at its first input that does not fit. If it
            # filled the gaps with smaller inputs, it might never be first in an empty batch.
            if not queue.requests or (not fitted and len(self._queues) > 1):
                active_queues.remove(queue)
        # Requests that did not fit return to the front of their queues. The first of them will meet
        # an empty batch, so none waits for ever.
        for queued in reversed(passed_over):
            self._queues[queued.tenant].requests.appendleft(queued)
        self._drop_empty_queues()
        return batch

    def _drop_empty_queues(self) -> None:
        self._queues = {name: queue for name, queue in self._queues.items() if queue.requests}

    def _take_turn(self, queued: QueuedRequest, streams: Streams, batch: list[BatchEntry]) -> bool:
        """Add the request's next inputs to `batch`. Return False if one of them did not fit."""
        while queued.tokens_left and queued.turn_tokens_left > 0:
            length = queued.lengths[queued.next_input]
            if length > self._max_length:
                fits = streams.reserve(length)
            else:
                fits = streams.place(length) is not None
            if not fits:
                return False
            batch.append(BatchEntry(queued, queued.next_input))
            queued.next_input += 1
            queued.tokens_left -= length
            queued.turn_tokens_left -= length
        return True

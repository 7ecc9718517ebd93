"""Decides which inputs of the waiting requests make up the next forward pass."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from ..common.protocol.errors import Overloaded
from ..common.protocol.requests import Tenant
from .packing import Streams

_ANYONE = Tenant()


@dataclass(eq=False, slots=True)
class QueuedRequest:
    """A request's inputs, and how many of them have been handed out."""

    lengths: Sequence[int]
    tokens_left: int
    credit: int  # tokens it may still place before the next request's turn
    tenant: str
    taken: int = 0


@dataclass(eq=False, slots=True)
class _Queue:
    """One tenant's requests, in the order of their turns."""

    weight: float
    service: float  # in tokens, over the weight
    requests: deque[QueuedRequest] = field(default_factory=deque)

    def tokens(self) -> int:
        return sum(queued.tokens_left for queued in self.requests)


class Pick(NamedTuple):
    queued: QueuedRequest
    item: int


class Batcher:
    """The tenant with the least service for its weight goes next.

    Its requests take turns of one stream's worth of tokens, so a huge one delays none by much.
    """

    def __init__(self, max_length: int, streams: int, max_waiting_tokens: int) -> None:
        self._max_length = max_length
        self._streams = streams
        self._max_waiting_tokens = max_waiting_tokens
        self._queues: dict[str, _Queue] = {}

    @property
    def capacity_tokens(self) -> int:
        """Only an input that is longer by itself makes a larger batch."""
        return self._max_length * self._streams

    @property
    def waiting_tokens(self) -> int:
        return sum(queue.tokens() for queue in self._queues.values())

    def add(self, lengths: Sequence[int], tenant: Tenant = _ANYONE) -> QueuedRequest:
        tokens = sum(lengths)
        least = min((queue.service for queue in self._queues.values()), default=0.0)
        own = self._queues.get(tenant.id) or _Queue(tenant.weight, least)
        # Turns are equal, so no request runs more tokens ahead of this one than this one has.
        ahead = sum(min(queued.tokens_left, tokens) for queued in own.requests)
        service = (ahead + tokens) / tenant.weight
        others = (queue for queue in self._queues.values() if queue is not own)
        ahead += sum(min(queue.tokens(), round(service * queue.weight)) for queue in others)
        if ahead > self._max_waiting_tokens:
            raise Overloaded(
                f"This request would wait for {ahead} tokens of others, and the limit is "
                f"{self._max_waiting_tokens}. Try again later."
            )
        queued = QueuedRequest(lengths, tokens, self._max_length, tenant.id)
        self._queues[tenant.id] = own
        own.weight = tenant.weight
        own.requests.append(queued)
        return queued

    def remove(self, queued: QueuedRequest) -> None:
        """Hand out no more of `queued`, if any of it is left."""
        if queued.tokens_left:
            queued.tokens_left = 0
            self._queues[queued.tenant].requests.remove(queued)
            self._drop_empty_queues()

    def next_batch(self) -> list[Pick]:
        """Whatever is waiting and fits. Empty only when nothing waits."""
        streams = Streams(self._max_length, self._streams)
        batch: list[Pick] = []
        passed_over: list[QueuedRequest] = []
        taking = list(self._queues.values())
        while taking:
            queue = min(taking, key=attrgetter("service"))
            queued = queue.requests.popleft()
            before = queued.tokens_left
            fitted = self._take_turn(queued, streams, batch)
            queue.service += (before - queued.tokens_left) / queue.weight
            if not fitted:
                passed_over.append(queued)
            elif queued.tokens_left:
                queued.credit = self._max_length
                queue.requests.append(queued)
            # Beside others, a tenant that filled the gaps might never meet an empty batch.
            if not queue.requests or (not fitted and len(self._queues) > 1):
                taking.remove(queue)
        # These keep their places, and the first meets an empty batch, so none waits for ever.
        for queued in reversed(passed_over):
            self._queues[queued.tenant].requests.appendleft(queued)
        self._drop_empty_queues()
        return batch

    def _drop_empty_queues(self) -> None:
        self._queues = {name: queue for name, queue in self._queues.items() if queue.requests}

    def _take_turn(self, queued: QueuedRequest, streams: Streams, batch: list[Pick]) -> bool:
        """False if the turn is cut short by an input that does not fit."""
        while queued.tokens_left and queued.credit > 0:
            length = queued.lengths[queued.taken]
            if not (streams.reserve if length > self._max_length else streams.place)(length):
                return False
            batch.append(Pick(queued, queued.taken))
            queued.taken += 1
            queued.tokens_left -= length
            queued.credit -= length
        return True

"""Decides which inputs of the waiting requests make up the next forward pass."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..protocol.errors import Overloaded
from .packing import Streams


@dataclass(eq=False, slots=True)
class QueuedRequest:
    """A request's inputs, and how many of them have been handed out."""

    lengths: Sequence[int]
    tokens_left: int
    credit: int  # tokens it may still place before the next request's turn
    taken: int = 0


class Pick(NamedTuple):
    queued: QueuedRequest
    item: int


class Batcher:
    """Requests take turns of one stream's worth of tokens, so a huge one delays none by much."""

    def __init__(self, max_length: int, streams: int, max_waiting_tokens: int) -> None:
        self._max_length = max_length
        self._streams = streams
        self._max_waiting_tokens = max_waiting_tokens
        self._queue: deque[QueuedRequest] = deque()

    @property
    def capacity_tokens(self) -> int:
        """Only an input that is longer by itself makes a larger batch."""
        return self._max_length * self._streams

    @property
    def waiting_tokens(self) -> int:
        return sum(queued.tokens_left for queued in self._queue)

    def add(self, lengths: Sequence[int]) -> QueuedRequest:
        tokens = sum(lengths)
        # Turns are equal, so no request runs more tokens ahead of this one than this one has.
        ahead = sum(min(queued.tokens_left, tokens) for queued in self._queue)
        if ahead > self._max_waiting_tokens:
            raise Overloaded(
                f"This request would wait for {ahead} tokens of others, and the limit is "
                f"{self._max_waiting_tokens}. Try again later."
            )
        queued = QueuedRequest(lengths, tokens, credit=self._max_length)
        self._queue.append(queued)
        return queued

    def remove(self, queued: QueuedRequest) -> None:
        """Hand out no more of `queued`, if any of it is left."""
        if queued.tokens_left:
            queued.tokens_left = 0
            self._queue.remove(queued)

    def next_batch(self) -> list[Pick]:
        """Whatever is waiting and fits. Empty only when nothing waits."""
        streams = Streams(self._max_length, self._streams)
        batch: list[Pick] = []
        passed_over: list[QueuedRequest] = []
        while self._queue:
            queued = self._queue.popleft()
            if not self._take_turn(queued, streams, batch):
                passed_over.append(queued)
            elif queued.tokens_left:
                queued.credit = self._max_length
                self._queue.append(queued)
        # These keep their order, and the first meets an empty batch, so none waits for ever.
        self._queue.extend(passed_over)
        return batch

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

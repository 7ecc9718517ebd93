"""Decides which inputs of the waiting requests make up the next forward pass."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..protocol.errors import Overloaded
from .packing import Streams


@dataclass(eq=False, slots=True)
class Job:
    """A request's inputs, and how many of them have been handed out."""

    lengths: Sequence[int]
    tokens_left: int
    credit: int  # tokens it may still place before the next job's turn
    taken: int = 0


class Pick(NamedTuple):
    job: Job
    item: int


class Batcher:
    """Jobs take turns of one stream's worth of tokens, so a huge one delays none by much."""

    def __init__(self, max_length: int, streams: int, max_waiting_tokens: int) -> None:
        self._max_length = max_length
        self._streams = streams
        self._max_waiting_tokens = max_waiting_tokens
        self._line: deque[Job] = deque()

    @property
    def capacity_tokens(self) -> int:
        """Only an input that is longer by itself makes a larger batch."""
        return self._max_length * self._streams

    @property
    def waiting_tokens(self) -> int:
        return sum(job.tokens_left for job in self._line)

    def add(self, lengths: Sequence[int]) -> Job:
        tokens = sum(lengths)
        # Turns are equal, so no job runs more tokens ahead of this one than this one has.
        ahead = sum(min(job.tokens_left, tokens) for job in self._line)
        if ahead > self._max_waiting_tokens:
            raise Overloaded(
                f"This request would wait for {ahead} tokens of others, and the limit is "
                f"{self._max_waiting_tokens}. Try again later."
            )
        job = Job(lengths, tokens, credit=self._max_length)
        self._line.append(job)
        return job

    def remove(self, job: Job) -> None:
        """Hand out no more of `job`, if any of it is left."""
        if job.tokens_left:
            job.tokens_left = 0
            self._line.remove(job)

    def next_batch(self) -> list[Pick]:
        """Whatever is waiting and fits. Empty only when nothing waits."""
        streams = Streams(self._max_length, self._streams)
        batch: list[Pick] = []
        passed_over: list[Job] = []
        while self._line:
            job = self._line.popleft()
            if not self._take_turn(job, streams, batch):
                passed_over.append(job)
            elif job.tokens_left:
                job.credit = self._max_length
                self._line.append(job)
        # These keep their order, and the first meets an empty batch, so none waits for ever.
        self._line.extend(passed_over)
        return batch

    def _take_turn(self, job: Job, streams: Streams, batch: list[Pick]) -> bool:
        """False if the turn is cut short by an input that does not fit."""
        while job.tokens_left and job.credit > 0:
            length = job.lengths[job.taken]
            if not (streams.reserve if length > self._max_length else streams.place)(length):
                return False
            batch.append(Pick(job, job.taken))
            job.taken += 1
            job.tokens_left -= length
            job.credit -= length
        return True

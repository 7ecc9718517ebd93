"""A worker with the real scheduler and block pool, whose steps take time but compute nothing."""

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from ...router.routing.estimates import prefill_pairs
from ...workers.engine.plan import Plan
from ...workers.engine.scheduler import Scheduler
from ...workers.engine.sequence import SequenceGroup
from ...workers.protocol.card import Capacity
from ...workers.protocol.events import Rates, Report
from ...workers.protocol.hashing import BlockHasher
from ...workers.protocol.requests import Request, Stops
from .trace import Arrival

TOKEN = array("i", [0])


@dataclass(frozen=True, slots=True)
class _TraceHasher:
    """Prompt blocks have the trace's names. It names no generated block, so those are unique."""

    prompt_hashes: Sequence[bytes]
    request_id: bytes
    block_size: int

    def extend(self, hashes: list[bytes], tokens: Sequence[int]) -> list[bytes]:
        hashes += self.prompt_hashes[len(hashes) :]
        own = range(len(hashes), len(tokens) // self.block_size)
        hashes += [b"%s/%d" % (self.request_id, at) for at in own]
        return hashes


class Worker:
    """Works in runs: one step, or all the decoding steps until something else would change."""

    def __init__(self, worker_id: str, capacity: Capacity, rates: Rates) -> None:
        self.id = worker_id
        self.scheduler = Scheduler(capacity)
        self.work_s = 0.0  # time in steps, without their fixed cost
        self.ends_at_s: float | None = None
        self._rates = rates
        self._inbox: list[SequenceGroup] = []
        self._plan = Plan(0)
        self._steps = 0
        self._began_at_s = self._first_step_s = 0.0

    def submit(self, request_id: str, arrival: Arrival, now_s: float) -> None:
        """The request joins when the step in progress ends, so the run may now end sooner."""
        request = Request(request_id, TOKEN * arrival.prompt_tokens, Stops(arrival.output_tokens))
        block_size = self.scheduler.capacity.block_size
        hasher = _TraceHasher(arrival.hashes, request_id.encode(), block_size)
        seq_group = SequenceGroup(request, cast(BlockHasher, hasher))
        seq_group.add_sequence()
        self._inbox.append(seq_group)
        if self.ends_at_s is None:
            self._plan, self._steps, self.ends_at_s = Plan(0), 0, now_s
        elif self._steps > 1:
            self._steps = bisect_left(range(self._steps), now_s, lo=1, key=self._end_of)
            self.ends_at_s = self._end_of(self._steps)

    def end_run(self) -> tuple[list[SequenceGroup], list[SequenceGroup]]:
        """Commit the run. Returns those that got their first token, and those that finished."""
        started, finished = [], []
        steps, scheduler = self._steps, self.scheduler
        for sequence, count in zip(self._plan.sequences, self._plan.counts, strict=True):
            seq_group, tokens = sequence.seq_group, sequence.tokens
            computed = sequence.computed + count * steps
            if computed >= len(tokens):
                if len(tokens) == len(seq_group.request.prompt):
                    started.append(seq_group)
                tokens.extend(TOKEN * steps)
            scheduler.advance(sequence, computed)
            if len(tokens) == len(seq_group.request.prompt) + seq_group.request.stops.max_tokens:
                scheduler.remove(seq_group)
                finished.append(seq_group)
        if steps:
            self.work_s += self._end_of(steps) - self._began_at_s - steps * self._rates.step_s
        for seq_group in self._inbox:
            scheduler.add(seq_group)
        self._inbox.clear()
        self.ends_at_s = None
        return started, finished

    def begin_run(self, now_s: float, skip_ahead: bool = True) -> None:
        scheduler, rates = self.scheduler, self._rates
        if scheduler.idle:
            return
        preemptions = scheduler.preemptions
        self._plan = plan = scheduler.schedule()
        pairs = context = 0
        steps = scheduler.capacity.block_size
        for sequence, count in zip(plan.sequences, plan.counts, strict=True):
            start, request = sequence.computed, sequence.seq_group.request
            if count == 1 and start + 1 == len(sequence.tokens) > len(request.prompt):
                context += start + 1
                last = len(request.prompt) + request.stops.max_tokens - 1
                steps = min(steps, last - start, sequence.table.writable - start)
            else:
                pairs += prefill_pairs(start, start + count)
                steps = 1
        self._steps = steps if skip_ahead and scheduler.preemptions == preemptions else 1
        self._began_at_s = now_s
        fed_s = sum(plan.counts) * rates.token_s + pairs * rates.pair_s
        self._first_step_s = rates.step_s + fed_s + context * rates.context_s
        self.ends_at_s = self._end_of(self._steps)

    def report(self) -> Report:
        events, load = self.scheduler.pool.drain_events(), self.scheduler.load(self._rates)
        return Report(self.id, events, load)

    def _end_of(self, steps: int) -> float:
        """Each step reads one more token of each sequence's context than the last."""
        growth_s = len(self._plan.counts) * self._rates.context_s
        return self._began_at_s + steps * self._first_step_s + growth_s * steps * (steps - 1) / 2

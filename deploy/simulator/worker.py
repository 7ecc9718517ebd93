"""A worker with the real scheduler and block pool, whose steps take time but compute nothing."""

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from ...workers.cache.tiers.peer import PeerTier
from ...workers.common.costs import prefill_pairs, step_seconds
from ...workers.common.protocol.events import Rates, Report
from ...workers.common.protocol.hashing import BlockHasher
from ...workers.common.protocol.peers import Fetch
from ...workers.common.protocol.requests import Request, Stops
from ...workers.common.protocol.scaling import ScalingStats
from ...workers.common.protocol.worker_info import Capacity
from ...workers.engine.scheduler.plan import StepPlan
from ...workers.engine.scheduler.scheduler import Scheduler
from ...workers.engine.sequence import SequenceGroup
from ...workers.serving.scaling_meter import ScalingMeter
from .tiers import ModelledTiers
from .trace import Arrival

TOKEN = array("i", [0])


@dataclass(frozen=True, slots=True)
class _TraceHasher:
    """Gives prompt blocks the trace's hashes, and each generated block a hash of its own."""

    prompt_hashes: Sequence[bytes]
    request_id: bytes
    block_size: int

    def extend(self, hashes: list[bytes], tokens: Sequence[int]) -> list[bytes]:
        hashes += self.prompt_hashes[len(hashes) :]
        generated = range(len(hashes), len(tokens) // self.block_size)
        hashes += [b"%s/%d" % (self.request_id, index) for index in generated]
        return hashes


class SimulatedWorker:
    """Advances in runs, each of which is one step or several steps that only decode.

    A run of several steps ends no later than when a sequence finishes or needs a new block.
    """

    def __init__(self, worker_id: str, capacity: Capacity, rates: Rates) -> None:
        self.id = worker_id
        self.scheduler = Scheduler(capacity)
        self.work_s = 0.0  # time in steps, without their fixed cost
        self.requests = 0  # running and waiting
        self.meter: ScalingMeter | None = None  # set if the fleet is autoscaled
        self.paid_from_s = 0.0  # when it was asked for
        self.stopped_at_s: float | None = None
        self.ends_at_s: float | None = None
        self.has_report = False  # whether the routers are due a report
        self.token_gaps: list[tuple[float, int]] = []  # seconds between two tokens, and how often
        self._rates = rates
        self._last_token_at_s: dict[SequenceGroup, float] = {}
        self._inbox: list[SequenceGroup] = []
        self._plan = StepPlan(0)
        self._steps = 0
        self._began_at_s = self._first_step_s = 0.0

    @property
    def peer_tier(self) -> PeerTier | None:
        tiers = self.scheduler.tiers
        return tiers.peer_tier if isinstance(tiers, ModelledTiers) else None

    def scaling_stats(self) -> ScalingStats:
        assert self.meter
        return self.meter.stats(self.scheduler.load(self._rates), self.requests, self.work_s)

    def submit(
        self, request_id: str, arrival: Arrival, fetch: Fetch | None, prefill_only: bool
    ) -> None:
        """Queue a request. It joins when the current run ends, so call `interrupt` next."""
        prompt, stops = TOKEN * arrival.prompt_tokens, Stops(arrival.output_tokens)
        request = Request(request_id, prompt, stops, fetch=fetch)
        request = request.for_prefill() if prefill_only else request
        block_size = self.scheduler.capacity.block_size
        hasher = _TraceHasher(arrival.hashes, request_id.encode(), block_size)
        seq_group = SequenceGroup(request, cast(BlockHasher, hasher))
        seq_group.add_sequence()
        self._inbox.append(seq_group)
        self.requests += 1
        if self.meter:
            self.meter.arrive(request_id, arrival.prompt_tokens)

    def interrupt(self, at_s: float) -> None:
        """End the run with the step that is in progress at that time."""
        if not self._steps:
            self.ends_at_s = at_s
        elif self._steps > 1:
            self._steps = bisect_left(range(self._steps), at_s, lo=1, key=self._end_of)
            self.ends_at_s = self._end_of(self._steps)

    def end_run(self) -> tuple[list[SequenceGroup], list[SequenceGroup]]:
        """Commit the run. Return the requests that got a first token, and those that finished."""
        started, finished = [], []
        steps, scheduler = self._steps, self.scheduler
        for sequence, count in zip(self._plan.sequences, self._plan.counts, strict=True):
            seq_group, tokens = sequence.seq_group, sequence.tokens
            computed = sequence.computed + count * steps
            if computed >= len(tokens):
                if len(tokens) == len(seq_group.request.prompt):
                    started.append(seq_group)
                self._record_token_gaps(seq_group)
                tokens.extend(TOKEN * min(steps, seq_group.request.stops.max_tokens))
            scheduler.advance_to(sequence, computed)
            length = len(seq_group.request.prompt) + seq_group.request.stops.max_tokens
            if len(tokens) == length and seq_group in self._last_token_at_s:
                del self._last_token_at_s[seq_group]
                scheduler.remove(seq_group)
                finished.append(seq_group)
        if steps:
            self.work_s += self._end_of(steps) - self._began_at_s - steps * self._rates.step_s
        self.requests -= len(finished)
        if self.meter:
            self._time_requests(self.meter, started, finished)
        for seq_group in self._inbox:
            scheduler.add(seq_group)
        self.has_report |= bool(steps or self._inbox)
        self._inbox.clear()
        self._plan = StepPlan(0)
        self._steps = 0
        self.ends_at_s = None
        return started, finished

    def begin_run(self, now_s: float, skip_ahead: bool = True) -> None:
        """Schedule a step, and with `skip_ahead` repeat it for as long as it only decodes."""
        scheduler, rates = self.scheduler, self._rates
        preemptions = scheduler.preemptions
        self._plan = plan = scheduler.schedule(rates)
        if not plan.sequences:
            self.ends_at_s = self._next_poll_s()
            self.has_report |= self.ends_at_s is None
            return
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
        self._first_step_s = step_seconds(rates, sum(plan.counts), pairs, context)
        self.ends_at_s = self._end_of(self._steps)
        self.has_report = True
        if (poll_s := self._next_poll_s()) is not None:
            self.interrupt(poll_s)

    def report(self) -> Report:
        """Return the cache events since the last report, and the current load."""
        events, load = self.scheduler.pool.drain_events(), self.scheduler.load(self._rates)
        self.has_report = False
        return Report(self.id, events, load, self.scheduler.tiers.drain_events())

    def _time_requests(
        self, meter: ScalingMeter, started: list[SequenceGroup], finished: list[SequenceGroup]
    ) -> None:
        for seq_group in started:
            load = self.scheduler.load(self._rates)
            meter.first_token(seq_group.request.id, seq_group.cached_tokens or 0, load)
        for seq_group in finished:
            meter.add_tokens(seq_group.request.id, seq_group.request.stops.max_tokens)
            meter.finish(seq_group.request.id)

    def _record_token_gaps(self, seq_group: SequenceGroup) -> None:
        """Record a request's token gaps in the run that ends, taking its steps as equally long."""
        steps, first_s = self._steps, self._began_at_s + self._first_step_s
        if (last_s := self._last_token_at_s.get(seq_group)) is not None:
            self.token_gaps.append((first_s - last_s, 1))
        self._last_token_at_s[seq_group] = last_s = self._end_of(steps)
        if steps > 1:
            self.token_gaps.append(((last_s - first_s) / (steps - 1), steps - 1))

    def _next_poll_s(self) -> float | None:
        tiers = self.scheduler.tiers
        return tiers.next_poll_s() if isinstance(tiers, ModelledTiers) else None

    def _end_of(self, steps: int) -> float:
        """Return when the run's first `steps` end. Each reads one more token of every context."""
        growth_s = len(self._plan.counts) * self._rates.context_s
        return self._began_at_s + steps * self._first_step_s + growth_s * steps * (steps - 1) / 2

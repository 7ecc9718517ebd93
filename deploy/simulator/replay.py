"""The simulator's event loop: arrivals, workers' steps and reports, in order of virtual time."""

from collections import deque
from dataclasses import dataclass
from functools import cached_property, partial
from heapq import heappop, heappush
from math import inf
from random import Random
from typing import NamedTuple

from ...router.routing.balancer import Balancer
from ...router.routing.ledger import Reservation, RoutingRequest
from ...workers.common.protocol.events import Report
from ...workers.common.protocol.peers import Fetch, Peer
from ...workers.common.protocol.worker_info import Capacity
from ...workers.engine.sequence import SequenceGroup
from ...workers.serving.scaling_meter import ScalingMeter
from ..autoscaling.scaler import SAMPLE_S
from .autoscaler import Scaling, SimulatedAutoscaler
from .baselines import make_policy
from .profile import Profile
from .storage import Storage
from .trace import Arrival, Trace
from .worker import SimulatedWorker

REPORT_DELAY_S = 0.002  # the time that a report takes from a worker to the routers


@dataclass(frozen=True, slots=True)
class Scenario:
    """The fleet, policy and traffic speed of one replay."""

    profile: Profile
    workers: int
    policy: str = "predicted_time"
    speed: float = 1.0  # a multiple of the trace's own speed
    routers: int = 1
    seed: int = 0
    slowdowns: tuple[float, ...] = (1.0,)  # how slow the workers are; repeated over the fleet
    prefill_workers: int = 0  # in addition to `workers`
    scaling: Scaling | None = None  # with this, `workers` is the least number, and the first


@dataclass(slots=True)
class ServedRequest:
    """A request that a worker took, with its times on the virtual clock."""

    arrival: Arrival
    router: Balancer
    reservation: Reservation
    arrived_at_s: float
    first_token_at_s: float = inf
    finished_at_s: float = inf
    cached_tokens: int = 0
    was_split: bool = False  # whether a prefill worker computed its prompt

    @property
    def ttft_s(self) -> float:
        """The time to the first token."""
        return self.first_token_at_s - self.arrived_at_s

    @property
    def tpot_s(self) -> float:
        """The mean time per output token after the first."""
        decoding_s = self.finished_at_s - self.first_token_at_s
        return decoding_s / max(1, self.arrival.output_tokens - 1)


class _Update(NamedTuple):
    """What a worker sent at the end of a run of steps, on its way to the routers."""

    due_at_s: float
    report: Report
    started: list[ServedRequest]
    finished: list[ServedRequest]


def capacity_of(profile: Profile, block_size: int) -> Capacity:
    """Return the limits of a worker with this profile."""
    blocks = profile.cache_tokens // block_size
    return Capacity(
        context_tokens=blocks * block_size,
        sequences=min(profile.max_running_sequences, profile.max_step_tokens),
        step_tokens=profile.max_step_tokens,
        blocks=blocks,
        block_size=block_size,
    )


class Replay:
    """One replay of a trace. The constructor runs it, and leaves the outcome in the attributes.

    A request is refused if it fits no cache, or if every queue is full. With `skip_ahead`, a worker
    takes consecutive steps that only decode as one event, called a run. That makes the replay
    quicker, and does not change its outcome.
    """

    def __init__(self, trace: Trace, scenario: Scenario, skip_ahead: bool = True) -> None:
        profile = scenario.profile
        self.served: list[ServedRequest] = []
        self.refused = 0
        self._skip_ahead = skip_ahead
        self._capacity = capacity_of(profile, trace.block_size)
        self._max_requests = self._capacity.sequences + profile.max_waiting_requests
        self._rng = Random(scenario.seed)
        self._now_s = 0.0
        # A heap of (the end of a run of steps, the worker's id). If a run is cut short, its old
        # entry stays in the heap and is skipped.
        self._ends: list[tuple[float, str]] = []
        self._updates: deque[_Update] = deque()
        self._storage = Storage(profile, trace.block_size, lambda: self._now_s)
        self._scenario = scenario
        self._routers = [self._make_router(scenario, rank) for rank in range(scenario.routers)]
        self.workers: dict[str, SimulatedWorker] = {}  # all that have ever run
        self.generators: list[str] = []  # those that are running, and not draining
        self.prefillers: list[str] = []
        self.warming: set[str] = set()
        for index in range(scenario.workers + scenario.prefill_workers):
            self.add_worker(prefills_only=index >= scenario.workers)
        self.autoscaler = SimulatedAutoscaler(self, scenario.scaling) if scenario.scaling else None
        self._next_tick_s = 0.0
        for arrival in trace.arrivals:
            self._scale_until(arrival.at_s / scenario.speed)
            self._advance_to(arrival.at_s / scenario.speed)
            self._dispatch(arrival)
        while self.autoscaler and any(worker.requests for worker in self.workers.values()):
            self._scale_until(self._next_tick_s)
        self._advance_to(inf)

    def paid_s(self, worker: SimulatedWorker) -> float:
        """Return how long a worker was starting, running or draining, up to the last answer."""
        end_s = self._end_s if worker.stopped_at_s is None else worker.stopped_at_s
        return max(0.0, end_s - worker.paid_from_s)

    @property
    def worker_hours(self) -> float:
        """The time of all workers together, including that of starts which did not finish."""
        total_s = sum(map(self.paid_s, self.workers.values()))
        if self.autoscaler:
            total_s += self.autoscaler.abandoned_s
            total_s += sum(max(0.0, self._end_s - asked_s) for asked_s in self.autoscaler.starting)
        return total_s / 3600

    @cached_property
    def _end_s(self) -> float:
        return max((served.finished_at_s for served in self.served), default=self._now_s)

    def add_worker(self, paid_from_s: float = 0.0, prefills_only: bool = False) -> SimulatedWorker:
        """Add a worker with an empty cache, which every router learns of at once."""
        scenario = self._scenario
        index = len(self.workers)
        rates = scenario.profile.rates(scenario.slowdowns[index % len(scenario.slowdowns)])
        worker = self.workers[str(index)] = SimulatedWorker(str(index), self._capacity, rates)
        worker.paid_from_s = paid_from_s
        if scenario.scaling:
            worker.meter = ScalingMeter(scenario.scaling.settings, lambda: self._now_s)
        self._storage.equip(worker.id, worker.scheduler, rates)
        worker.scheduler.tiers.on_wake = partial(self.wake, worker)
        (self.prefillers if prefills_only else self.generators).append(worker.id)
        identity = "alike" if scenario.profile.link_gb_per_s else None
        for router in self._routers:
            router.add_worker(worker.id, identity, prefills_only)
        self._deliver(_Update(self._now_s, worker.report(), [], []))
        return worker

    def remove_worker(self, worker: SimulatedWorker) -> None:
        """Stop a worker that has drained."""
        worker.stopped_at_s = self._now_s
        self._storage.remove(worker.id)
        for router in self._routers:
            router.remove_worker(worker.id)

    def wake(self, worker: SimulatedWorker) -> None:
        """Make a worker look at its requests and loads as soon as its current step allows."""
        worker.interrupt(self._now_s)
        self._expect_end(worker)

    def _scale_until(self, time_s: float) -> None:
        """Play the autoscaler's turns up to `time_s`, and the events before them."""
        while self.autoscaler and self._next_tick_s <= time_s:
            self._advance_to(self._next_tick_s)
            self.autoscaler.tick(self._now_s)
            self._next_tick_s += SAMPLE_S

    def _make_router(self, scenario: Scenario, rank: int) -> Balancer:
        rng = Random(self._rng.random())
        router = Balancer(make_policy(scenario.policy, rng), self._capacity.block_size, rng)
        router.set_rank(rank, scenario.routers)
        return router

    def _advance_to(self, time_s: float) -> None:
        """Play the events up to `time_s`.

        A run that ends exactly then is left for later, so that requests with one timestamp are all
        routed before any worker has begun one of them.
        """
        while True:
            ends_at_s = self._ends[0][0] if self._ends else inf
            if self._updates and self._updates[0].due_at_s <= min(ends_at_s, time_s):
                self._now_s = self._updates[0].due_at_s
                self._deliver(self._updates.popleft())
            elif ends_at_s < time_s:
                _, worker_id = heappop(self._ends)
                worker = self.workers[worker_id]
                if worker.ends_at_s == ends_at_s:
                    self._now_s = ends_at_s
                    self._end_run(worker, ends_at_s)
            else:
                break
        if time_s < inf:
            self._now_s = time_s

    def _dispatch(self, arrival: Arrival) -> None:
        """Route an arriving request through a random router, or refuse it."""
        router = self._rng.choice(self._routers)
        routing_request = RoutingRequest(
            str(len(self.served)), arrival.hashes, arrival.prompt_tokens
        )
        allowed = self._not_full(self.generators)
        allowed = [name for name in allowed if name not in self.warming] or allowed
        prefillers = self._not_full(self.prefillers)
        fits = arrival.prompt_tokens + arrival.output_tokens <= self._capacity.context_tokens
        reservation = router.reserve(routing_request, allowed, prefillers) if fits else None
        if reservation is None:
            self.refused += 1
            return
        self.served.append(ServedRequest(arrival, router, reservation, self._now_s))
        self._submit(self.served[-1])

    def _not_full(self, worker_ids: list[str]) -> list[str]:
        return [name for name in worker_ids if self.workers[name].requests < self._max_requests]

    def _submit(self, served: ServedRequest) -> None:
        reservation = served.reservation
        worker = self.workers[reservation.worker_id]
        fetch = None
        if peer_id := reservation.reuse.peer_id:
            fetch = Fetch(
                Peer(peer_id, "", 0), reservation.cached_tokens // self._capacity.block_size
            )
        worker.submit(
            reservation.routing_request.id, served.arrival, fetch, reservation.prefill_only
        )
        self.wake(worker)

    def _send_to_decoder(self, served: ServedRequest) -> None:
        """Route a request again, now that a prefill worker has computed its prompt."""
        reservation = served.router.reserve(served.reservation.routing_request, self.generators)
        assert reservation
        served.reservation = reservation
        served.was_split = True
        self._submit(served)

    def _end_run(self, worker: SimulatedWorker, now_s: float) -> None:
        """End a worker's run of steps, begin its next, and send its report to the routers."""
        started, finished = worker.end_run()
        for seq_group in started:
            served = self._served(seq_group)
            served.first_token_at_s = now_s
            if not served.was_split:
                served.cached_tokens = seq_group.cached_tokens or 0
        for seq_group in finished:
            self._served(seq_group).finished_at_s = now_s
        worker.begin_run(now_s, self._skip_ahead)
        self._expect_end(worker)
        if worker.has_report:
            update = _Update(
                due_at_s=now_s + REPORT_DELAY_S,
                report=worker.report(),
                started=[self._served(seq_group) for seq_group in started],
                finished=[self._served(seq_group) for seq_group in finished],
            )
            self._updates.append(update)

    def _deliver(self, update: _Update) -> None:
        """Give a worker's update to the routers."""
        for router in self._routers:
            router.apply(update.report)
        for served in update.started:
            served.router.first_token(served.reservation)
        for served in update.finished:
            served.router.release(served.reservation, served.arrival.output_tokens)
            if served.reservation.prefill_only:
                self._send_to_decoder(served)

    def _expect_end(self, worker: SimulatedWorker) -> None:
        if worker.ends_at_s is not None:
            heappush(self._ends, (worker.ends_at_s, worker.id))

    def _served(self, seq_group: SequenceGroup) -> ServedRequest:
        return self.served[int(seq_group.request.id)]

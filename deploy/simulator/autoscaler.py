"""Plays the part of Serve in a replay: it starts and stops workers as the real scaler decides."""

from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol

from ...configs.settings import AutoscalingSettings
from ...workers.common.protocol.peers import WARM_UP_PEERS, WARM_UP_S, Peer
from ..autoscaling.scaler import Scaler
from .worker import SimulatedWorker

DEFAULT_START_S = 60.0


@dataclass(frozen=True, slots=True)
class Scaling:
    """How a simulated fleet grows and shrinks."""

    settings: AutoscalingSettings
    start_s: float = DEFAULT_START_S  # from asking for a worker until it runs

    def describe(self) -> str:
        settings = self.settings
        aim = "the goal" if settings.has_goal else f"{settings.target_requests:g} requests each"
        return f"scaled to {aim} with at most {settings.max_workers}"


class Fleet(Protocol):
    """What the autoscaler needs of a replay."""

    workers: dict[str, SimulatedWorker]  # all that have ever run
    generators: list[str]  # those that are running, and not draining
    warming: set[str]  # those of them that routers still avoid

    def add_worker(self, paid_from_s: float) -> SimulatedWorker: ...

    def remove_worker(self, worker: SimulatedWorker) -> None: ...

    def wake(self, worker: SimulatedWorker) -> None: ...


class SimulatedAutoscaler:
    """Changes a fleet each time that `tick` is called."""

    def __init__(self, fleet: Fleet, scaling: Scaling) -> None:
        self.starting: deque[float] = deque()  # when each worker that is starting was asked for
        self.abandoned_s = 0.0  # the time spent on starts that were called off
        self.peak_workers = len(fleet.generators)
        self._fleet = fleet
        self._start_s = scaling.start_s
        self._scaler: Scaler[str] = Scaler(scaling.settings, len(fleet.generators))
        self._warm_ups: dict[str, tuple[float, list[Future[None]]]] = {}  # with their deadlines
        self._draining: dict[str, list[Future[None]]] = {}  # with their hand-overs

    def tick(self, now_s: float) -> None:
        fleet = self._fleet
        while self.starting and self.starting[0] + self._start_s <= now_s:
            self._warm_up(fleet.add_worker(self.starting.popleft()), now_s)
        self._end_fetches(now_s)
        stats = {name: fleet.workers[name].scaling_stats() for name in fleet.generators}
        target = len(fleet.generators) + len(self.starting)
        wanted = self._scaler.decide(now_s, target, stats)
        self.starting.extend([now_s] * (wanted - target))
        for _ in range(target - wanted):
            if self.starting:
                self.abandoned_s += now_s - self.starting.pop()
            else:
                self._drain(min(fleet.generators, key=self._scaler.loss_costs.__getitem__))
        self.peak_workers = max(self.peak_workers, len(fleet.generators))

    def _warm_up(self, worker: SimulatedWorker, now_s: float) -> None:
        """Have a new worker fetch hot prefixes from its busiest peers."""
        fleet = self._fleet
        if not (tier := worker.peer_tier):
            return
        peers = [fleet.workers[name] for name in fleet.generators if name != worker.id]
        busiest = sorted(peers, key=lambda peer: -peer.requests)[:WARM_UP_PEERS]
        fetches = []
        for peer in busiest:
            assert peer.peer_tier
            blocks = tier.warm_up_blocks() // len(busiest)
            prefixes = peer.peer_tier.recent_prefixes(0, len(peers) + 1, blocks, shared_first=True)
            fetches.append(tier.take_over(Peer(peer.id, "", 0), prefixes))
        fleet.warming.add(worker.id)
        self._warm_ups[worker.id] = now_s + WARM_UP_S, fetches
        fleet.wake(worker)

    def _drain(self, name: str) -> None:
        """Send a worker no more requests, and have the others fetch its latest conversations."""
        fleet = self._fleet
        fleet.generators.remove(name)
        hand_overs = self._draining[name] = []
        if leaving := fleet.workers[name].peer_tier:
            for index, successor in enumerate(map(fleet.workers.__getitem__, fleet.generators)):
                tier = successor.peer_tier
                assert tier
                prefixes = leaving.recent_prefixes(
                    index, len(fleet.generators), tier.spare_blocks()
                )
                hand_overs.append(tier.take_over(Peer(name, "", 0), prefixes))
                fleet.wake(successor)

    def _end_fetches(self, now_s: float) -> None:
        """Let the workers that have warmed up take traffic, and stop those that have drained."""
        fleet = self._fleet
        for name, (deadline_s, fetches) in list(self._warm_ups.items()):
            if now_s >= deadline_s or all(fetch.done() for fetch in fetches):
                del self._warm_ups[name]
                fleet.warming.remove(name)
        for name, hand_overs in list(self._draining.items()):
            worker = fleet.workers[name]
            if not worker.requests and all(hand_over.done() for hand_over in hand_overs):
                del self._draining[name]
                fleet.remove_worker(worker)

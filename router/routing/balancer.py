"""One router's view of its workers, and its choice among them. Nothing here waits or does I/O."""

from collections import Counter, deque
from collections.abc import Hashable, Iterable, Sequence
from random import Random

from ...workers.common.protocol.events import Report
from ...workers.common.protocol.snapshots import snapshot_key
from .index import DEVICE, Match, PrefixIndex
from .ledger import Reservation, RoutingRequest, WorkerLedger
from .policies import Candidate, Policy, RoutingContext
from .reuse import RemoteMatch, best_remote_match, blocks_to_read, plan_reuse
from .split import choose_prefiller
from .staleness import StaleRates
from .weighted_load import weighted_load

RECENT_REQUESTS = 256  # the popularity of a prefix is counted over this many requests
MEMORY_REQUESTS = 32  # the moving averages remember about this many requests


class Balancer:
    """Chooses a worker for each request of one model.

    `apply` takes in the workers' reports. A request then goes through `reserve`, `first_token` and
    `release`.
    """

    def __init__(
        self, policy: Policy, block_size: int, rng: Random | None = None, *, learning: bool = False
    ) -> None:
        """`learning` says that workers start with rough step costs and correct them as they run.

        Real workers do. Simulated ones know their costs from the start.
        """
        self.index = PrefixIndex()
        self._policy = policy
        self._block_size = block_size
        self._rng = rng or Random()
        self._ledgers: dict[str, WorkerLedger] = {}
        # Only workers that serve KV to their peers have an entry here.
        self._identities: dict[str, Hashable] = {}
        self._prefillers: set[str] = set()
        # The keys of the recurrent snapshots that each prefill in flight will leave.
        self._snapshots: dict[Reservation, list[bytes]] = {}
        self._reservations_made = 0
        self._traffic = _TrafficStats()
        self._stale_rates = StaleRates(learning)
        self._rank = 0
        self._routers = 1

    def set_rank(self, rank: int, routers: int) -> None:
        """Say which of several routers this is, so that they do not all pick the same worker."""
        self._rank = rank
        self._routers = routers

    @property
    def is_leader(self) -> bool:
        """Whether this router does the jobs that only one of the routers should."""
        return self._rank == 0

    def peers(self, worker_id: str, among: Iterable[str]) -> list[str]:
        """Return the workers of `among` that can exchange KV with this worker."""
        identity = self._identities.get(worker_id)
        if identity is None:
            return []
        return [other for other in among if self._identities.get(other) == identity]

    def add_worker(
        self, worker_id: str, identity: Hashable = None, prefills_only: bool = False
    ) -> None:
        """Add a worker, which can be chosen after its first report.

        Workers of one `identity` are peers, and can fetch KV from each other.
        """
        if identity is not None:
            self._identities[worker_id] = identity
        if prefills_only:
            self._prefillers.add(worker_id)
        if worker_id not in self._ledgers:
            self._ledgers[worker_id] = WorkerLedger()
            self.index.add_worker(worker_id)
            self._stale_rates.add_worker(worker_id)

    def remove_worker(self, worker_id: str) -> None:
        """Forget a worker, with its cached blocks and its reservations."""
        self._identities.pop(worker_id, None)
        self._prefillers.discard(worker_id)
        if ledger := self._ledgers.pop(worker_id, None):
            for reservation in ledger.reservations:
                self._forget_snapshots(reservation)
            self.index.remove_worker(worker_id)
            self._stale_rates.remove_worker(worker_id)

    def in_flight(self, worker_id: str) -> int:
        """Return how many requests this router has at a worker."""
        ledger = self._ledgers.get(worker_id)
        return len(ledger.reservations) if ledger else 0

    def apply(self, report: Report) -> None:
        """Take in a worker's report. Its reports must come in order, from its snapshot on."""
        worker_id = report.worker_id
        ledger = self._ledgers.get(worker_id)
        if not ledger:
            return
        for tier, rate in report.load.tier_rates.items():  # the worker's tiers, nearest first
            if not rate.reads_from_peers:
                self.index.add_tier(worker_id, tier)
        for tier, events in {DEVICE: report.events, **report.tier_events}.items():
            self.index.evict(worker_id, events.removed, tier)
            self.index.store(worker_id, events.stored, tier)
        ledger.report(report.load)
        self._stale_rates.report(worker_id, report.load)

    def reserve(
        self,
        request: RoutingRequest,
        allowed: Iterable[str] | None = None,
        prefillers: Sequence[str] = (),
    ) -> Reservation | None:
        """Choose a worker, and count the request as part of that worker's load.

        Returns None if no `allowed` worker has reported yet. By default all generating workers are
        allowed. A long uncached prompt may be reserved at one of the `prefillers` instead.
        """
        if allowed is None:
            allowed = [worker for worker in self._ledgers if worker not in self._prefillers]
        matches = self._match(request)
        remote_matches = self._remote_matches(matches)
        candidates = self._candidates(request, allowed, matches, remote_matches)
        if not candidates:
            return None
        candidates = [
            weighted_load(candidate, request, self._traffic.output_tokens)
            for candidate in self._stale_rates.revise(candidates)
        ]
        costs = self._policy(self._observe(request, candidates))
        lowest = min(costs)
        chosen = self._rng.choice(
            [candidate for candidate, cost in zip(candidates, costs, strict=True) if cost == lowest]
        )
        if peer_prefillers := self.peers(chosen.worker_id, prefillers):
            others = self._candidates(request, peer_prefillers, matches, remote_matches)
            decoder, *others = self._stale_rates.revise([chosen, *others])
            if prefiller := choose_prefiller(request, decoder, others):
                return self._reserve(request, prefiller, prefill_only=True)
        return self._reserve(request, chosen)

    def first_token(self, reservation: Reservation) -> None:
        """Record that a request's prompt has been computed."""
        if ledger := self._ledger_of(reservation):
            ledger.settle_prefill(reservation)
            self._forget_snapshots(reservation)  # the worker has reported those that it kept

    def release(self, reservation: Reservation, output_tokens: int | None = None) -> None:
        """Record that a request has left its worker. A second call does nothing.

        If the request finished, pass the `output_tokens` of all its answers together.
        """
        if ledger := self._ledger_of(reservation):
            request = reservation.routing_request
            ledger.release(reservation)
            self._forget_snapshots(reservation)
            self.index.remove_in_flight(reservation.worker_id, request.hashes)
            if output_tokens is not None and not reservation.prefill_only:
                self._traffic.finished(output_tokens / request.num_sequences)

    def _reserve(
        self, request: RoutingRequest, chosen: Candidate, prefill_only: bool = False
    ) -> Reservation:
        reservation = Reservation(request, chosen.worker_id, chosen.reuse, prefill_only)
        self._reservations_made += 1
        chosen.ledger.reserve(reservation, self._reservations_made)
        new_tokens = request.prompt_tokens - reservation.cached_tokens
        self._stale_rates.reserve(chosen, new_tokens + self._traffic.output_tokens)
        if request.snapshot_depths is not None:
            self._expect_snapshots(reservation, request.snapshot_depths)
        self.index.add_in_flight(chosen.worker_id, request.hashes)
        return reservation

    def _ledger_of(self, reservation: Reservation) -> WorkerLedger | None:
        """Return a reservation's ledger, or None if it was released or its worker is gone."""
        ledger = self._ledgers.get(reservation.worker_id)
        return ledger if ledger and reservation in ledger.reservations else None

    def _expect_snapshots(self, reservation: Reservation, depths: frozenset[int]) -> None:
        """Credit a worker with the recurrent snapshots that a prompt's prefill will leave.

        Besides those at `depths`, the worker takes one where the prompt branches off from the
        prompts that it has already.
        """
        hashes = reservation.routing_request.hashes
        cached_depth = reservation.cached_tokens // self._block_size
        branch_depth = self.index.match(hashes)[reservation.worker_id].depth
        new_depths = [depth for depth in depths | {branch_depth} if depth > cached_depth]
        keys = [snapshot_key(hashes[depth - 1]) for depth in new_depths]
        self._snapshots[reservation] = keys
        self.index.add_in_flight(reservation.worker_id, keys)

    def _forget_snapshots(self, reservation: Reservation) -> None:
        if keys := self._snapshots.pop(reservation, None):
            self.index.remove_in_flight(reservation.worker_id, keys)

    def _match(self, request: RoutingRequest) -> dict[str, Match]:
        """Return each worker's match. A worker always computes the prompt's last token."""
        reusable = (request.prompt_tokens - 1) // self._block_size if request.reuses else 0
        is_recurrent = request.snapshot_depths is not None
        return self.index.match(request.hashes[:reusable], is_recurrent)

    def _remote_matches(self, matches: dict[str, Match]) -> dict[Hashable, RemoteMatch]:
        """Return the longest prefix of the prompt that is stored among each identity's workers.

        Of workers with equally long prefixes, the one that has it in the nearest tiers is chosen.
        """
        holders = {
            worker: load
            for worker in self._identities
            if matches[worker].stored_depth and (load := self._ledgers[worker].load)
        }

        def merit(worker: str) -> tuple[int, int, int]:
            match = matches[worker]
            to_read = sum(blocks_to_read(match, holders[worker]).values())
            return match.stored_depth, -to_read, -sum(match.offloaded.values())

        # The best worker of each identity comes last, and so overwrites the others.
        best = {self._identities[worker]: worker for worker in sorted(holders, key=merit)}
        return {
            identity: best_remote_match(worker, matches[worker], holders[worker], self._block_size)
            for identity, worker in best.items()
        }

    def _candidates(
        self,
        request: RoutingRequest,
        workers: Iterable[str],
        matches: dict[str, Match],
        remote_matches: dict[Hashable, RemoteMatch],
    ) -> list[Candidate]:
        """Describe, for the policy, each of these workers that has sent a report."""
        foreign = self._foreign_workers()
        longest_stored = max([match.stored_depth for match in matches.values()], default=0)
        candidates = []
        for worker in workers:
            ledger = self._ledgers.get(worker)
            if not (ledger and ledger.load):
                continue
            match = matches[worker]
            remote_match = remote_matches.get(self._identities.get(worker))
            reuse = plan_reuse(match, ledger.load, self._block_size, remote_match)
            wanted_blocks = self.index.in_flight_blocks(worker) + len(request.hashes) - match.active
            copying_blocks = min(match.depth, longest_stored) - match.stored_depth
            copying_tokens = copying_blocks * self._block_size
            is_foreign = worker in foreign
            candidates.append(
                Candidate(
                    worker, reuse, ledger.load, ledger, is_foreign, wanted_blocks, copying_tokens
                )
            )
        return candidates

    def _foreign_workers(self) -> set[str]:
        """Return the workers that other routers prefer.

        The routers partition the workers among themselves, all in the same order.
        """
        if self._routers <= 1:
            return set()
        workers = sorted(self._ledgers.keys() - self._prefillers)
        partitions = max(1, min(self._routers, len(workers)))
        return set(workers).difference(workers[self._rank % partitions :: partitions])

    def _observe(self, request: RoutingRequest, candidates: list[Candidate]) -> RoutingContext:
        """Add a request to the traffic statistics, and return all that the policy may read.

        The other routers' traffic is assumed to be like this router's.
        """
        traffic = self._traffic
        depth = max([candidate.reuse.own_tokens for candidate in candidates]) // self._block_size
        last_matched = request.hashes[depth - 1] if depth else None
        sharers = 0
        if last_matched:
            sharers = max(traffic.matches(last_matched), self.index.in_flight_prompts(last_matched))
        unreported_tokens = sum([candidate.ledger.unreported_tokens for candidate in candidates])
        traffic.arrived(last_matched, unreported_tokens / len(candidates))
        return RoutingContext(
            request,
            candidates,
            self._block_size,
            traffic.output_tokens,
            sharers=self._routers * sharers,
            unseen_tokens=self._routers * traffic.unreported_tokens,
            remaining_tokens=traffic.remaining_tokens,
        )


class _TrafficStats:
    """What a router has learned from its recent requests."""

    def __init__(self) -> None:
        self.output_tokens = 256.0  # the moving average of an answer's length
        # The moving average, at a request's arrival, of the tokens per worker that were sent but
        # are in no report yet.
        self.unreported_tokens = 0.0
        self._recent: deque[bytes | None] = deque()
        self._matches: Counter[bytes | None] = Counter()
        # Decaying sums of the answers' lengths and of their squares. Rare long answers decide the
        # second, so these remember more requests than the averages do.
        self._lengths = 0.0
        self._squared_lengths = 0.0

    @property
    def remaining_tokens(self) -> float:
        """The mean number of tokens still to come, in an answer that is met at a random time."""
        return self._squared_lengths / max(1.0, 2 * self._lengths)

    def matches(self, block: bytes) -> int:
        """Return how many recent requests had a longest match that ended with this block."""
        return self._matches[block]

    def arrived(self, last_matched: bytes | None, unreported_tokens: float) -> None:
        """Record a request, by the last block of its longest match."""
        self.unreported_tokens += (unreported_tokens - self.unreported_tokens) / MEMORY_REQUESTS
        self._recent.append(last_matched)
        self._matches[last_matched] += 1
        if len(self._recent) > RECENT_REQUESTS:
            oldest = self._recent.popleft()
            self._matches[oldest] -= 1
            if not self._matches[oldest]:
                del self._matches[oldest]

    def finished(self, output_tokens: float) -> None:
        """Record the length of a finished answer."""
        self.output_tokens += (output_tokens - self.output_tokens) / MEMORY_REQUESTS
        self._lengths += output_tokens - self._lengths / RECENT_REQUESTS
        self._squared_lengths += output_tokens**2 - self._squared_lengths / RECENT_REQUESTS

"""One router's view of its workers, and its choice among them. Nothing here waits or does I/O."""

from collections.abc import Hashable, Iterable, Sequence
from random import Random

from ...workers.common.protocol.events import Report
from ...workers.common.protocol.snapshots import snapshot_key
from .index import DEVICE, Match, PrefixIndex
from .ledger import Reservation, RoutingRequest, WorkerLoad
from .policies import Candidate, Policy, RoutingContext
from .reuse import RemoteMatch, best_remote_match, plan_reuse
from .split import choose_prefiller
from .staleness import StaleRates
from .traffic import TrafficStats
from .weighted_load import weighted_load


class Balancer:
    def __init__(
        self, policy: Policy, block_size: int, rng: Random | None = None, *, learning: bool = False
    ) -> None:
        """Real workers are `learning` their rates. Simulated ones know them from the start."""
        self.index = PrefixIndex()
        self._policy = policy
        self._block_size = block_size
        self._rng = rng or Random()
        self._accounts: dict[str, WorkerLoad] = {}
        self._identities: dict[str, Hashable] = {}  # of the workers that serve their peers
        self._prefillers: set[str] = set()
        self._snapshots: dict[Reservation, list[bytes]] = {}  # that prefills in flight will leave
        self._turns = 0
        self._traffic, self._stale_rates = TrafficStats(), StaleRates(learning)
        self._rank, self._routers = 0, 1

    def set_rank(self, rank: int, routers: int) -> None:
        """Say which of several routers this is, so that they do not all pick the same worker."""
        self._rank, self._routers = rank, routers

    @property
    def leads(self) -> bool:
        """Whether this router does what only one of them should."""
        return self._rank == 0

    def peers(self, worker_id: str, among: Iterable[str]) -> list[str]:
        """Those that can exchange KV with the worker."""
        identity = self._identities.get(worker_id)
        alike = [name for name in among if self._identities.get(name) == identity]
        return [] if identity is None else alike

    def add_worker(
        self, worker_id: str, identity: Hashable = None, prefills_only: bool = False
    ) -> None:
        """It can be chosen after its first report. Workers of one `identity` are peers."""
        if identity is not None:
            self._identities[worker_id] = identity
        if prefills_only:
            self._prefillers.add(worker_id)
        if worker_id not in self._accounts:
            self._accounts[worker_id] = WorkerLoad()
            self.index.add_worker(worker_id)
            self._stale_rates.add_worker(worker_id)

    def remove_worker(self, worker_id: str) -> None:
        self._identities.pop(worker_id, None)
        self._prefillers.discard(worker_id)
        if account := self._accounts.pop(worker_id, None):
            for reservation in account.reservations:
                self._withdraw_snapshots(reservation)
            self.index.remove_worker(worker_id)
            self._stale_rates.remove_worker(worker_id)

    def in_flight(self, worker_id: str) -> int:
        """This router's requests at the worker."""
        account = self._accounts.get(worker_id)
        return len(account.reservations) if account else 0

    def apply(self, report: Report) -> None:
        """Take in a worker's reports in order, from its snapshot on."""
        if account := self._accounts.get(report.worker_id):
            for tier, events in ((DEVICE, report.events), *report.tier_events.items()):
                self.index.evict(report.worker_id, events.removed, tier)
                self.index.store(report.worker_id, events.stored, tier)
            account.report(report.load)
            self._stale_rates.report(report.worker_id, report.load)

    def reserve(
        self,
        routing_request: RoutingRequest,
        allowed: Iterable[str] | None = None,
        prefillers: Sequence[str] = (),
    ) -> Reservation | None:
        """Choose a worker and count the request against it; None if none is `allowed`.

        A long uncached prompt may be booked at one of the `prefillers` instead.
        """
        matches = self._match(routing_request)
        remote_matches = self._remote_matches(matches)
        names = (
            [n for n in self._accounts if n not in self._prefillers] if allowed is None else allowed
        )
        if not (candidates := self._candidates(routing_request, names, matches, remote_matches)):
            return None
        candidates = [
            weighted_load(each, routing_request, self._traffic.output_tokens)
            for each in self._stale_rates.revise(candidates)
        ]
        costs = self._policy(self._observe(routing_request, candidates))
        lowest = min(costs)
        chosen = self._rng.choice(
            [candidate for candidate, cost in zip(candidates, costs, strict=True) if cost == lowest]
        )
        if alike := self.peers(chosen.worker_id, prefillers):
            others = self._candidates(routing_request, alike, matches, remote_matches)
            decoder, *others = self._stale_rates.revise([chosen, *others])
            if prefiller := choose_prefiller(routing_request, decoder, others):
                return self._reserve(routing_request, prefiller, prefill_only=True)
        return self._reserve(routing_request, chosen)

    def first_token(self, reservation: Reservation) -> None:
        if account := self._account(reservation):
            account.settle_prefill(reservation)
            self._withdraw_snapshots(reservation)  # those that the worker kept are reported by now

    def release(self, reservation: Reservation, output_tokens: int | None = None) -> None:
        """Safe to call twice. Give `output_tokens`, of all answers, if the request finished."""
        if account := self._account(reservation):
            account.release(reservation)
            self._withdraw_snapshots(reservation)
            self.index.withdraw(reservation.worker_id, reservation.routing_request.hashes)
            if output_tokens is not None and not reservation.prefill_only:
                self._traffic.finished(output_tokens / reservation.routing_request.num_sequences)

    def _reserve(
        self, routing_request: RoutingRequest, chosen: Candidate, prefill_only: bool = False
    ) -> Reservation:
        reservation = Reservation(routing_request, chosen.worker_id, chosen.reuse, prefill_only)
        self._turns += 1
        chosen.account.reserve(reservation, self._turns)
        new_tokens = routing_request.prompt_tokens - reservation.cached_tokens
        self._stale_rates.reserve(chosen, new_tokens + self._traffic.output_tokens)
        if routing_request.snapshot_depths is not None:
            self._promise_snapshots(reservation, routing_request.snapshot_depths)
        self.index.promise(chosen.worker_id, routing_request.hashes)
        return reservation

    def _account(self, reservation: Reservation) -> WorkerLoad | None:
        account = self._accounts.get(reservation.worker_id)
        return account if account and reservation in account.reservations else None

    def _promise_snapshots(self, reservation: Reservation, depths: frozenset[int]) -> None:
        """The worker adds one where the prompt parts from those that it already has."""
        hashes, cached = (
            reservation.routing_request.hashes,
            reservation.cached_tokens // self._block_size,
        )
        parting = self.index.match(hashes)[reservation.worker_id].depth
        keys = [snapshot_key(hashes[depth - 1]) for depth in depths | {parting} if depth > cached]
        self._snapshots[reservation] = keys
        self.index.promise(reservation.worker_id, keys)

    def _withdraw_snapshots(self, reservation: Reservation) -> None:
        if keys := self._snapshots.pop(reservation, None):
            self.index.withdraw(reservation.worker_id, keys)

    def _match(self, routing_request: RoutingRequest) -> dict[str, Match]:
        reusable = (
            (routing_request.prompt_tokens - 1) // self._block_size if routing_request.reuses else 0
        )
        return self.index.match(
            routing_request.hashes[:reusable], routing_request.snapshot_depths is not None
        )

    def _remote_matches(self, matches: dict[str, Match]) -> dict[Hashable, RemoteMatch]:
        """For each identity, the longest stored prefix, from the nearest tier that has it."""
        ranked = sorted(
            [name for name in self._identities if matches[name].stored_depth],
            key=lambda name: (matches[name].stored_depth, -matches[name].disk, -matches[name].host),
        )
        best = {self._identities[name]: name for name in ranked}
        return {
            identity: best_remote_match(name, matches[name], load, self._block_size)
            for identity, name in best.items()
            if (load := self._accounts[name].load)
        }

    def _candidates(
        self,
        routing_request: RoutingRequest,
        names: Iterable[str],
        matches: dict[str, Match],
        remote_matches: dict[Hashable, RemoteMatch],
    ) -> list[Candidate]:
        foreign, candidates = self._foreign_workers(), []
        stored_depth = max([match.stored_depth for match in matches.values()], default=0)
        for name in names:
            if (account := self._accounts.get(name)) and (load := account.load):
                match, remote_match = matches[name], remote_matches.get(self._identities.get(name))
                reuse = plan_reuse(match, load, self._block_size, remote_match)
                wanted = (
                    self.index.promised_blocks(name) + len(routing_request.hashes) - match.active
                )
                copying = (min(match.depth, stored_depth) - match.stored_depth) * self._block_size
                candidates.append(
                    Candidate(name, reuse, load, account, name in foreign, wanted, copying)
                )
        return candidates

    def _foreign_workers(self) -> set[str]:
        """Routers deal the workers out among themselves, all in the same order."""
        if self._routers <= 1:
            return set()
        names = sorted(self._accounts.keys() - self._prefillers)
        shares = max(1, min(self._routers, len(names)))
        return set(names).difference(names[self._rank % shares :: shares])

    def _observe(
        self, routing_request: RoutingRequest, candidates: list[Candidate]
    ) -> RoutingContext:
        """The other routers' traffic is taken to be like this one's."""
        traffic, size = self._traffic, self._block_size
        depth = max(candidate.reuse.own_tokens for candidate in candidates) // size
        last = routing_request.hashes[depth - 1] if depth else None
        sharers = max(traffic.matches(last), self.index.promises(last)) if last else 0
        unreported = sum([candidate.account.unreported_tokens for candidate in candidates])
        traffic.arrived(last, unreported / len(candidates))
        sharers, unseen = self._routers * sharers, self._routers * traffic.unreported_tokens
        return RoutingContext(
            routing_request, candidates, size, traffic.output_tokens, sharers, unseen
        )

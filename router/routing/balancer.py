"""One router's view of its workers, and its choice among them. Nothing here waits or does I/O."""

from collections.abc import Iterable
from random import Random

from ...workers.protocol.events import Report
from ...workers.protocol.snapshots import snapshot_key
from .index import PrefixIndex
from .ledger import Account, Booking, Demand
from .policies import Candidate, Policy, RoutingContext
from .traffic import TrafficStats


class Balancer:
    def __init__(self, policy: Policy, block_size: int, rng: Random | None = None) -> None:
        self.index = PrefixIndex()
        self._policy = policy
        self._block_size = block_size
        self._rng = rng or Random()
        self._accounts: dict[str, Account] = {}
        self._snapshots: dict[Booking, list[bytes]] = {}  # that prefills in flight will leave
        self._turns = 0
        self._traffic = TrafficStats()
        self._rank, self._routers = 0, 1

    def set_rank(self, rank: int, routers: int) -> None:
        """Say which of several routers this is, so that they do not all pick the same worker."""
        self._rank, self._routers = rank, routers

    def add_worker(self, worker_id: str) -> None:
        """The worker can be chosen once a report of it has been applied."""
        if worker_id not in self._accounts:
            self._accounts[worker_id] = Account()
            self.index.add_worker(worker_id)

    def remove_worker(self, worker_id: str) -> None:
        if account := self._accounts.pop(worker_id, None):
            for booking in account.bookings:
                self._withdraw_snapshots(booking)
            self.index.remove_worker(worker_id)

    def in_flight(self, worker_id: str) -> int:
        """This router's requests at the worker."""
        account = self._accounts.get(worker_id)
        return len(account.bookings) if account else 0

    def apply(self, report: Report) -> None:
        """Take in a worker's reports in order, from its snapshot on."""
        if account := self._accounts.get(report.worker_id):
            self.index.evict(report.worker_id, report.events.removed)
            self.index.store(report.worker_id, report.events.stored)
            account.report(report.load)

    def book(self, demand: Demand, allowed: Iterable[str] | None = None) -> Booking | None:
        """Choose a worker and count the request against it; None if there is none to choose."""
        candidates = self._candidates(demand, self._accounts if allowed is None else allowed)
        if not candidates:
            return None
        costs = self._policy(self._observe(demand, candidates))
        lowest = min(costs)
        chosen = self._rng.choice(
            [candidate for candidate, cost in zip(candidates, costs, strict=True) if cost == lowest]
        )
        booking = Booking(demand, chosen.worker_id, chosen.cached_tokens)
        self._turns += 1
        chosen.account.book(booking, self._turns)
        if demand.snapshot_depths is not None:
            self._promise_snapshots(booking, demand.snapshot_depths)
        self.index.promise(chosen.worker_id, demand.hashes)
        return booking

    def first_token(self, booking: Booking) -> None:
        if account := self._account(booking):
            account.settle_prefill(booking)
            self._withdraw_snapshots(booking)  # those that the worker kept are reported by now

    def release(self, booking: Booking, output_tokens: int | None = None) -> None:
        """Safe to call twice. Give `output_tokens`, of all answers, if the request finished."""
        if account := self._account(booking):
            account.release(booking)
            self._withdraw_snapshots(booking)
            self.index.withdraw(booking.worker_id, booking.demand.hashes)
            if output_tokens is not None:
                self._traffic.finished(output_tokens / booking.demand.num_sequences)

    def _account(self, booking: Booking) -> Account | None:
        account = self._accounts.get(booking.worker_id)
        return account if account and booking in account.bookings else None

    def _promise_snapshots(self, booking: Booking, depths: frozenset[int]) -> None:
        """The worker adds one where the prompt parts from those that it already has."""
        hashes, cached = booking.demand.hashes, booking.cached_tokens // self._block_size
        parting = self.index.match(hashes)[booking.worker_id]
        keys = [snapshot_key(hashes[depth - 1]) for depth in depths | {parting} if depth > cached]
        self._snapshots[booking] = keys
        self.index.promise(booking.worker_id, keys)

    def _withdraw_snapshots(self, booking: Booking) -> None:
        if keys := self._snapshots.pop(booking, None):
            self.index.withdraw(booking.worker_id, keys)

    def _candidates(self, demand: Demand, allowed: Iterable[str]) -> list[Candidate]:
        size = self._block_size
        reusable = (demand.prompt_tokens - 1) // size if demand.reuses else 0
        depths = self.index.match(demand.hashes[:reusable])
        if demand.snapshot_depths is not None:
            resumable = self.index.resumable
            depths = {name: resumable(name, demand.hashes, depth) for name, depth in depths.items()}
        foreign = self._foreign_workers()
        return [
            Candidate(name, depths[name] * size, load, account, name in foreign)
            for name in allowed
            if (account := self._accounts.get(name)) and (load := account.load)
        ]

    def _foreign_workers(self) -> set[str]:
        """Routers deal the workers out among themselves, all in the same order."""
        shares = min(self._routers, len(self._accounts))
        if shares <= 1:
            return set()
        names = sorted(self._accounts)
        return set(names).difference(names[self._rank % shares :: shares])

    def _observe(self, demand: Demand, candidates: list[Candidate]) -> RoutingContext:
        """The other routers' traffic is taken to be like this one's."""
        traffic, size = self._traffic, self._block_size
        depth = max(candidate.cached_tokens for candidate in candidates) // size
        last = demand.hashes[depth - 1] if depth else None
        sharers = max(traffic.matches(last), self.index.promises(last)) if last else 0
        unreported = sum([candidate.account.unreported_tokens for candidate in candidates])
        traffic.arrived(last, unreported / len(candidates))
        sharers, unseen = self._routers * sharers, self._routers * traffic.unreported_tokens
        return RoutingContext(demand, candidates, size, traffic.output_tokens, sharers, unseen)

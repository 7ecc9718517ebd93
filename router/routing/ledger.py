"""Tracks each worker's load: its latest report, plus what this router has sent it since."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from ...workers.common.costs import prefill_pairs
from ...workers.common.protocol.events import Backlog, Load
from ...workers.common.protocol.hashing import CacheIdentity
from ...workers.common.protocol.requests import Request, Tenant
from ...workers.common.protocol.snapshots import snapshot_depths
from .reuse import Reuse


@dataclass(frozen=True, slots=True)
class RoutingRequest:
    """The facts about a request that routing needs."""

    id: str
    hashes: Sequence[bytes]  # of the prompt's full blocks
    prompt_tokens: int
    num_sequences: int = 1
    adapter: bytes | None = None  # the digest of its LoRA adapter
    reuses: bool = True  # whether it may use cached blocks, which prompt logprobs rule out
    # If the model is recurrent: after how many blocks the prefill leaves a snapshot of its state.
    snapshot_depths: frozenset[int] | None = None
    tenant: Tenant = field(default_factory=Tenant)

    @classmethod
    def of(cls, request: Request, identity: CacheIdentity, recurrent: bool = False) -> Self:
        """Describe a request, hashing its prompt's blocks as workers of this `identity` do."""
        depths = frozenset(snapshot_depths(request, identity.block_size)) if recurrent else None
        return cls(
            request.id,
            identity.prompt_hashes(request),
            len(request.prompt),
            request.num_sequences,
            request.adapter.digest if request.adapter else None,
            reuses=not request.prompt_logprobs,
            snapshot_depths=depths,
            tenant=request.tenant,
        )


@dataclass(frozen=True, slots=True, eq=False)
class Reservation:
    """A request that this router has assigned to a worker, and counts in that worker's load."""

    routing_request: RoutingRequest
    worker_id: str
    reuse: Reuse
    prefill_only: bool = False  # the request then needs a second reservation, to decode

    @property
    def cached_tokens(self) -> int:
        """How many of the prompt's tokens the router expects that worker not to compute."""
        return self.reuse.tokens


class WorkerLedger:
    """One worker's load, as this router knows it.

    A report covers the requests of all routers. So a reservation is added to the reported load only
    until a report shows its request.
    """

    def __init__(self) -> None:
        self.reservations: set[Reservation] = set()
        self.load: Load | None = None  # None until the worker's first report
        self.unreported_tokens = 0  # uncached prompt tokens that no report covers yet
        self.last_turn = 0  # the serial number of this router's latest reservation here
        self._reported: Load | None = None
        self._unreported: set[Reservation] = set()

    def report(self, load: Load) -> None:
        """Take the worker's latest load, and stop adding the reservations that it covers."""
        self._reported = load
        self._unreported = {
            reservation
            for reservation in self._unreported
            if reservation.routing_request.id not in load.prefilling
        }
        self._total()

    def reserve(self, reservation: Reservation, turn: int) -> None:
        """Add a reservation. `turn` is its serial number among all of this router's."""
        self.last_turn = turn
        self.reservations.add(reservation)
        self._unreported.add(reservation)
        self._total()

    def settle_prefill(self, reservation: Reservation) -> None:
        """Stop adding a reservation whose prompt has been computed.

        A short prefill can begin and end between two reports, so that none of them shows it.
        """
        if reservation in self._unreported:
            self._unreported.remove(reservation)
            self._total()

    def release(self, reservation: Reservation) -> None:
        """Remove the reservation of a request that has left the worker."""
        self.reservations.remove(reservation)
        self.settle_prefill(reservation)

    def _total(self) -> None:
        """Recompute `load` as the latest report plus the reservations that it does not cover."""
        self.unreported_tokens = 0
        self.load = reported = self._reported
        if not self._unreported:
            return
        backlogs = dict(reported.backlogs) if reported else {}
        pairs = 0
        for reservation in self._unreported:
            request = reservation.routing_request
            new_tokens = request.prompt_tokens - reservation.cached_tokens
            self.unreported_tokens += new_tokens
            pairs += prefill_pairs(reservation.cached_tokens, request.prompt_tokens)
            Backlog.extend(backlogs, request.tenant, new_tokens)
        if reported:
            requests = [reservation.routing_request for reservation in self._unreported]
            loading_s = sum([reservation.reuse.load_s for reservation in self._unreported])
            adapters = [request.adapter for request in requests if request.adapter]
            self.load = replace(
                reported,
                backlogs=backlogs,
                waiting=reported.waiting + len(requests),
                prefill_tokens=reported.prefill_tokens + self.unreported_tokens,
                prefill_pairs=reported.prefill_pairs + pairs,
                loading_s=reported.loading_s + loading_s,
                prefilling=reported.prefilling.union([request.id for request in requests]),
                adapters=reported.adapters.union(adapters),
            )

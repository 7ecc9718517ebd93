"""Who owes what: a worker's reported load, plus what this router has sent it since."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from ...workers.common.protocol.events import Backlog, Load
from ...workers.common.protocol.hashing import CacheIdentity
from ...workers.common.protocol.requests import Request, Tenant
from ...workers.common.protocol.snapshots import snapshot_depths
from .estimates import prefill_pairs
from .reuse import Reuse


@dataclass(frozen=True, slots=True)
class RoutingRequest:
    """What routing knows of a request."""

    id: str
    hashes: Sequence[bytes]  # of the prompt's full blocks
    prompt_tokens: int
    num_sequences: int = 1
    adapter: bytes | None = None  # its digest
    reuses: bool = True
    snapshot_depths: frozenset[int] | None = None  # that it leaves, if the model is recurrent
    tenant: Tenant = field(default_factory=Tenant)

    @classmethod
    def of(cls, request: Request, identity: CacheIdentity, recurrent: bool = False) -> Self:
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
    routing_request: RoutingRequest
    worker_id: str
    reuse: Reuse
    prefill_only: bool = False  # the request then needs a second booking, to decode

    @property
    def cached_tokens(self) -> int:
        """As predicted."""
        return self.reuse.tokens


class WorkerLoad:
    """One worker's load. Reports cover all routers, so a booking counts until one shows it."""

    def __init__(self) -> None:
        self.reservations: set[Reservation] = set()
        self.load: Load | None = None
        self.unreported_tokens = 0
        self.starting: set[Reservation] = set()  # that have no first token yet
        self.last_turn = 0  # of this router's bookings, the number of this worker's latest
        self._reported: Load | None = None
        self._unreported: set[Reservation] = set()

    def report(self, load: Load) -> None:
        self._reported = load
        self._unreported = {
            b for b in self._unreported if b.routing_request.id not in load.prefilling
        }
        self._total()

    def reserve(self, reservation: Reservation, turn: int) -> None:
        self.last_turn = turn
        self.reservations.add(reservation)
        self.starting.add(reservation)
        self._unreported.add(reservation)
        self._total()

    def settle_prefill(self, reservation: Reservation) -> None:
        """A short prefill can begin and end between two reports."""
        self.starting.discard(reservation)
        if reservation in self._unreported:
            self._unreported.remove(reservation)
            self._total()

    def release(self, reservation: Reservation) -> None:
        self.reservations.remove(reservation)
        self.settle_prefill(reservation)

    def _total(self) -> None:
        reservations = self._unreported
        spans = [
            (reservation.cached_tokens, reservation.routing_request.prompt_tokens)
            for reservation in reservations
        ]
        self.unreported_tokens = sum(end - start for start, end in spans)
        self.load = load = self._reported
        if load and reservations:
            backlogs = dict(load.backlogs)
            for reservation, (start, end) in zip(reservations, spans, strict=True):
                Backlog.extend(backlogs, reservation.routing_request.tenant, end - start)
            self.load = replace(
                load,
                backlogs=backlogs,
                waiting=load.waiting + len(reservations),
                prefill_tokens=load.prefill_tokens + self.unreported_tokens,
                prefill_pairs=load.prefill_pairs + sum(prefill_pairs(*span) for span in spans),
                loading_s=load.loading_s + sum(b.reuse.load_s for b in reservations),
                prefilling=load.prefilling.union(b.routing_request.id for b in reservations),
                adapters=load.adapters.union(
                    b.routing_request.adapter for b in reservations if b.routing_request.adapter
                ),
            )

"""One generation, from its arrival until its last output has been read."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from ...workers.protocol.errors import RequestError
from ...workers.protocol.requests import Request
from ...workers.transport.stream import OutputStream
from ..routing.ledger import Booking, Demand
from .dispatcher import Movable
from .transcript import Transcript


@dataclass(slots=True)
class Attempt:
    """A request's stay at one worker. Its id is its own, so no output of an earlier one gets in."""

    id: str
    booking: Booking
    answered: bool = False


class RequestState(OutputStream, Movable):
    def __init__(
        self,
        request: Request,
        demand: Demand,
        timeout_s: float | None,
        abort: Callable[["RequestState", RequestError | None], None],
    ) -> None:
        super().__init__(request.id, timeout_s, abort)
        self.transcript = Transcript(request)
        self.demand = demand
        self.attempt: Attempt | None = None
        self.attempts = 0
        self.refused_by: set[str] = set()
        self.arrived_at = time.monotonic()
        self.first_output_at: float | None = None

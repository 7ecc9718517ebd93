"""One generation, from its arrival until its last output has been read."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from ...workers.common.protocol.errors import RequestError
from ...workers.common.protocol.outputs import Output, Prefill
from ...workers.common.protocol.requests import Request
from ...workers.common.transport.stream import OutputStream
from ..log_context import current_log_context
from ..routing.ledger import Reservation, RoutingRequest
from .connection import GeneratorConnection
from .dispatcher import Movable
from .pin import VersionPin
from .transcript import Transcript


@dataclass(slots=True)
class Attempt:
    """A request's stay at one worker. Its id is its own, so no output of an earlier one gets in."""

    id: str
    worker: GeneratorConnection
    reservation: Reservation
    moves: int  # before it
    sent_at: float = field(default_factory=time.monotonic)
    answered_at: float = 0
    left_at: float = 0
    prefill: Prefill | None = None

    def answer(self, output: Output) -> None:
        self.answered_at, self.prefill = time.monotonic(), output.prefill


@dataclass(frozen=True, slots=True)
class Split:
    """What a prefill worker found and did."""

    prefill: Prefill
    predicted_cached_tokens: int

    def credit(self, later: Prefill) -> None:
        """What was computed for this very request does not count as cached."""
        later.cached_tokens = min(later.cached_tokens, self.prefill.cached_tokens)
        later.queue_s += self.prefill.queue_s


class RoutedRequest(OutputStream, Movable):
    def __init__(
        self,
        request: Request,
        routing_request: RoutingRequest,
        pin: VersionPin,
        timeout_s: float | None,
        abort: Callable[["RoutedRequest", RequestError | None], None],
    ) -> None:
        super().__init__(request.id, timeout_s, abort)
        self.transcript = Transcript(request)
        self.routing_request = routing_request
        self.pin = pin
        self.attempt: Attempt | None = None
        self.attempts = 0
        self.cleared_at_tokens = 0  # of its answers, by when it is no longer a suspect
        self.stays: list[Attempt] = []  # those that are over
        self.log_context = current_log_context()
        self.was_split = False  # it went to a prefill worker, whatever came of that
        self.split: Split | None = None
        self.refused_by: set[str] = set()
        self.arrived_at = time.monotonic()
        self.first_output_at: float | None = None

"""The router's state for one generation, from its arrival until its last output has been read."""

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
from .dispatcher import FailoverState
from .pin import VersionPin
from .transcript import Transcript


@dataclass(slots=True)
class Attempt:
    """One try of a request at one worker.

    Each attempt has an id of its own, so a late output of an earlier attempt is ignored.
    """

    id: str
    worker: GeneratorConnection
    reservation: Reservation
    moves: int  # the request's failovers before this attempt
    sent_at: float = field(default_factory=time.monotonic)
    answered_at: float = 0
    left_at: float = 0
    prefill: Prefill | None = None

    def answer(self, output: Output) -> None:
        """Record the attempt's first output."""
        self.answered_at = time.monotonic()
        self.prefill = output.prefill


@dataclass(frozen=True, slots=True)
class Split:
    """What a prefill worker reported of a prompt, and what the router had predicted."""

    prefill: Prefill
    predicted_cached_tokens: int

    def credit(self, later: Prefill) -> None:
        """Correct the generating worker's report, `later`, for the prefill worker's part.

        Tokens that the prefill worker computed for this very request do not count as cached.
        """
        later.cached_tokens = min(later.cached_tokens, self.prefill.cached_tokens)
        later.queue_s += self.prefill.queue_s


class RoutedRequest(OutputStream, FailoverState):
    """A request's stream of outputs, with all that is needed to resume it at another worker."""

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
        self.attempt: Attempt | None = None  # None while the request is at no worker
        self.attempts = 0
        self.probation_ends_at_tokens = 0  # with so many output tokens, a suspect is cleared
        self.past_attempts: list[Attempt] = []
        self.log_context = current_log_context()
        self.was_split = False  # whether it was sent to a prefill worker, with any result
        self.split: Split | None = None
        self.refused_by: set[str] = set()  # the workers whose queues were full
        self.arrived_at = time.monotonic()
        self.first_output_at: float | None = None

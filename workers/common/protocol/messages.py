"""What a link carries, and the address at which a router finds it.

Fields travel by name. A side that ignored one could answer wrongly, so any change to a message,
or to a class inside one, takes a new `VERSION`, and only equal versions connect.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from .control import ControlState, ControlStatus, TensorInfo, TransferGroup, Weights
from .encoding import EmbedRequest, Encoded, EncoderStatus, RerankRequest, TokenizeRequest
from .errors import RequestError
from .events import Report, Stats
from .outputs import Output
from .peers import Peer
from .requests import Request
from .worker_info import WorkerInfo

VERSION = 4

Handshake = tuple[int, str, bytes]
"""A worker's protocol version, id and packed address. It goes through Ray, and never changes."""


@dataclass(frozen=True)
class Address:
    """Where a worker listens for routers, and the secrets that the two sides show each other."""

    worker_id: str
    pid: int
    node: str
    host: str
    port: int
    router_secret: bytes = field(repr=False)
    worker_secret: bytes = field(repr=False)


@dataclass(frozen=True)
class GeneratorAddress(Address):
    """The address of a generating worker, with what routers need to know before they link."""

    worker_info: WorkerInfo
    fingerprint: bytes  # of how the worker hashes blocks; see `link.fingerprint`
    peer: Peer | None = None  # where other workers fetch this one's KV


class Command(Struct, tag=True):
    """A message from a router to a worker, about one request."""

    request_id: str


class Generate(Command):
    request: Request
    moved: bool = False  # If another worker had accepted it, a full queue does not refuse it.


class Embed(Command):
    request: EmbedRequest


class Rerank(Command):
    request: RerankRequest


class Tokenize(Command):
    request: TokenizeRequest


class Cancel(Command):
    """Stop the request. The worker does not answer this."""


class Quarantine(Command):
    """Run a request that is suspected of crashing workers with no other request beside it.

    The quarantine lasts until the request ends, or until `EndQuarantine` arrives.
    """

    command: Generate | Embed | Rerank | Tokenize


class EndQuarantine(Command):
    """The quarantined request has proved harmless, so other requests may run beside it."""


class TakeOver(Command):
    """Fetch a draining peer's hottest prefixes.

    They are dealt out among `num_successors` workers, of which this one is number `index`.
    """

    peer: Peer
    index: int = 0
    num_successors: int = 1


class WarmUp(Command):
    """Fetch hot prefixes from these peers. An update with `warm` answers it.

    A worker does so only once, whichever router asks. `fleet_size` includes the worker itself.
    """

    peers: Sequence[Peer]
    fleet_size: int


class Reset(Command):
    """Empty every tier, of one tenant's blocks or of all. An update's `reset` answers it."""

    tenant: str | None = None


class MoveTo(Command):
    """Pause, sleep or change weights, as `state` says. Updates with a `control` answer it."""

    state: ControlState


class Abort(Command):
    """End the requests with these `client_id`s, or all. The `TaskResult` is their number."""

    client_ids: Sequence[str] | None


class StageUpdate(Command):
    """Load weights beside the present ones. The `TaskResult` is their digest."""

    weights: Weights
    within_budget: bool = False  # drop the present ones first, as `memory_gb` counts one copy


class DiscardUpdate(Command):
    """Forget staged weights, because some worker could not load them."""

    weights: Weights


class JoinTrainer(Command):
    """Join the group in which a trainer broadcasts tensors."""

    group: TransferGroup


class StartTransfer(Command):
    """Begin a new set of tensors. The command's id becomes that of the update."""


class ReceiveTensors(Command):
    """Take these tensors from the trainer's group."""

    tensors: Sequence[TensorInfo]


class FinishTransfer(Command):
    """Complete the received tensors to a checkpoint. The `TaskResult` is the update's id."""


UpdateTask = (
    StageUpdate | DiscardUpdate | JoinTrainer | StartTransfer | ReceiveTensors | FinishTransfer
)


class TaskResult(Struct):
    """A worker's answer to an `UpdateTask` or an `Abort`."""

    request_id: str
    value: str = ""
    error: RequestError | None = None


class GeneratorUpdate(Struct, omit_defaults=True):
    """A message from a generating worker to a router.

    A refusal is an output with an error, for a request that was never `accepted`.
    """

    outputs: Sequence[Output] = ()
    accepted: str | None = None  # the id of a request that the worker has just accepted
    report: Report | None = None  # comes with the two fields below
    stats: Stats | None = None
    draining: bool = False
    warm: bool = False  # answers `WarmUp`, after the fetched blocks have been reported
    reset: str | None = None  # the id of a finished `Reset`, whose evictions have been reported
    # Comes with a report: the id of the quarantined request that is running, "" while the worker
    # is being emptied for one, or None.
    quarantined: str | None = None
    crash: str | None = None  # sent last: a digest of the exception that ended the engine
    control: ControlStatus | None = None  # in a link's first update, and whenever it changes
    result: TaskResult | None = None
    aborted: Sequence[str] = ()  # the ids of requests that end here, with the tokens so far
    returned: Sequence[str] = ()  # the ids of requests that a pause has stopped; send them again


class EncoderUpdate(Struct, omit_defaults=True):
    """A message from an encoder worker to a router: its status, and perhaps one answer."""

    status: EncoderStatus
    draining: bool = False
    request_id: str | None = None  # comes with one of the two fields below
    answer: Encoded | None = None
    error: RequestError | None = None
    quarantined: str | None = None  # as in `GeneratorUpdate`

"""What a link carries, and the address at which a router finds it.

Fields travel by name. A side that ignored one could answer wrongly, so any change to a message,
or to a class inside one, takes a new `VERSION`, and only equal versions connect.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from .encoding import EmbedRequest, Encoded, EncoderStatus, RerankRequest, TokenizeRequest
from .errors import RequestError
from .events import Report, Stats
from .outputs import Output
from .peers import Peer
from .requests import Request
from .worker_info import WorkerInfo

VERSION = 4

Handshake = tuple[int, str, bytes]
"""A worker's version, id and packed address. It travels through Ray, in every version's shape."""


@dataclass(frozen=True)
class Address:
    worker_id: str
    pid: int
    node: str
    host: str
    port: int
    router_secret: bytes = field(repr=False)
    worker_secret: bytes = field(repr=False)


@dataclass(frozen=True)
class GeneratorAddress(Address):
    worker_info: WorkerInfo
    fingerprint: bytes  # of the way in which it hashes blocks
    peer: Peer | None = None  # where other workers fetch its KV


class Command(Struct, tag=True):
    """From a router, about one request."""

    request_id: str


class Generate(Command):
    request: Request
    moved: bool = False  # another worker had accepted it, so a full queue does not refuse it


class Embed(Command):
    request: EmbedRequest


class Rerank(Command):
    request: RerankRequest


class Tokenize(Command):
    request: TokenizeRequest


class Cancel(Command):
    pass


class Quarantine(Command):
    """Run a suspect of crashes with no other request, until it ends or is `EndQuarantine`."""

    command: Generate | Embed | Rerank | Tokenize


class EndQuarantine(Command):
    """The request that runs alone has shown that it is harmless."""


class TakeOver(Command):
    """Fetch the hottest prefixes of a draining peer: those of share `index`, out of `shares`."""

    peer: Peer
    index: int = 0
    shares: int = 1


class Reset(Command):
    """Empty every tier, of one tenant's blocks or of all. An update's `reset` answers it."""

    tenant: str | None = None


class GeneratorUpdate(Struct, omit_defaults=True):
    """A refusal is an output with an error, for a request never `accepted`."""

    outputs: Sequence[Output] = ()
    accepted: str | None = None
    report: Report | None = None  # comes with the two fields below
    stats: Stats | None = None
    draining: bool = False
    reset: str | None = None  # the id of a `Reset` that is done, and that reports have told of
    trial: str | None = None  # with a report: who runs alone; empty while the others leave
    crash: str | None = None  # sent last: a digest of the exception that ended the engine


class EncoderUpdate(Struct, omit_defaults=True):
    status: EncoderStatus
    draining: bool = False
    request_id: str | None = None  # comes with one of the two fields below
    answer: Encoded | None = None
    error: RequestError | None = None
    trial: str | None = None  # as a generator's

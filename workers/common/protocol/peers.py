"""The messages with which one worker fetches KV from another, its peer."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec import Struct


@dataclass(frozen=True, slots=True)
class Peer:
    """Where a worker serves its KV. Routers pass this on to workers of the same identity."""

    worker_id: str
    host: str
    port: int
    client_secret: bytes = field(default=b"", repr=False)
    server_secret: bytes = field(default=b"", repr=False)


@dataclass(frozen=True, slots=True)
class Fetch:
    """A router's hint that `peer` holds the prompt's first `blocks` blocks, in some tier."""

    peer: Peer
    blocks: int


@dataclass(frozen=True, slots=True)
class Prefix:
    """The block hashes of one of a tenant's cached prefixes."""

    tenant: str
    hashes: Sequence[bytes]


class PeerRequest(Struct, tag=True):
    """The one request of a connection. A peer of another identity answers with nothing."""

    space: bytes  # a digest of the asking worker's identity


class GetPages(PeerRequest):
    """Asks for pages. The answer is each one's checksum and bytes, until the peer lacks one."""

    pages: list[tuple[bytes, int]]  # (hash, cache group)


class GetHottest(PeerRequest):
    """Asks a draining peer for the part of its latest prefixes that goes to successor `index`.

    The answer is a `Hottest`. The peer stays up until the asking worker closes the connection.
    """

    index: int
    num_successors: int
    max_blocks: int


class Hottest(Struct):
    """The answer to `GetHottest`, most recent prefix first."""

    prefixes: list[Prefix]

"""The messages with which one worker fetches KV from another, its peer."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec import Struct

WARM_UP_PEERS = 4  # a new worker fetches hot prefixes from at most this many peers
WARM_UP_S = 5.0  # it takes traffic after this long, even if it has not finished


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
    """Asks a peer for the part of its latest prefixes that goes to successor `index`.

    The answer is a `Hottest`. A draining peer stays up until the asking worker hangs up.
    """

    index: int
    num_successors: int
    max_blocks: int
    shared_first: bool = False  # begin with the prefixes that several conversations share


class Hottest(Struct):
    """The answer to `GetHottest`, in the order in which to fetch."""

    prefixes: list[Prefix]

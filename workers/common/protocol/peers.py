"""Where one worker fetches KV from another."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec import Struct


@dataclass(frozen=True, slots=True)
class Peer:
    """Routers learn it from a worker's address, and pass it on to workers of the same identity."""

    worker_id: str
    host: str
    port: int
    client_secret: bytes = field(default=b"", repr=False)
    server_secret: bytes = field(default=b"", repr=False)


@dataclass(frozen=True, slots=True)
class Fetch:
    """A hint: the peer holds the prompt's first `blocks` blocks, in one tier or another."""

    peer: Peer
    blocks: int


@dataclass(frozen=True, slots=True)
class Prefix:
    tenant: str
    hashes: Sequence[bytes]


class PeerRequest(Struct, tag=True):
    """One for each connection. A peer of another identity answers it with nothing."""

    space: bytes  # a digest of the asker's identity


class GetPages(PeerRequest):
    """The answer is a checksum and the bytes of each, up to the first that the peer lacks."""

    pages: list[tuple[bytes, int]]


class GetHottest(PeerRequest):
    """The answer is a `Hottest`. A draining peer stays until the asker hangs up."""

    index: int
    shares: int
    most_blocks: int


class Hottest(Struct):
    prefixes: list[Prefix]

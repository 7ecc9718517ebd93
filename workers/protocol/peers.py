"""Where one worker fetches KV from another."""

from collections.abc import Sequence
from dataclasses import dataclass, field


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

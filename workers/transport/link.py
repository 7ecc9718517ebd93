"""The connection between one router and one worker.

It carries all of their requests, so a whole step's outputs cost one write and one read. A message
is a pickle, and so neither side reads one before the other has shown its half of a secret.
"""

import asyncio
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field
from hmac import compare_digest
from typing import Any

from ..protocol.card import WorkerCard
from ..protocol.events import Report, Stats
from ..protocol.hashing import CacheIdentity
from ..protocol.outputs import Output
from ..protocol.requests import Adapter, Media, Request, Stops

HEARTBEAT_S = 0.5
HANDSHAKE_TIMEOUT_S = 5.0
_LENGTH_BYTES = 8


@dataclass(frozen=True, slots=True)
class Address:
    """All that a router needs to use a worker. It travels through Ray, never over a link."""

    worker_id: str
    pid: int
    node: str
    host: str
    port: int
    card: WorkerCard
    fingerprint: bytes
    router_secret: bytes = field(repr=False)
    worker_secret: bytes = field(repr=False)


@dataclass(slots=True)
class Submit:
    request: Request
    moved: bool = False  # another worker had accepted it, so a full queue does not refuse it


@dataclass(slots=True)
class Cancel:
    request_id: str


class AskSnapshot:
    pass


@dataclass(slots=True)
class Update:
    """From the worker. A refusal is an output with an error, for a request never `accepted`."""

    outputs: Sequence[Output] = ()
    accepted: str | None = None
    report: Report | None = None
    stats: Stats | None = None
    draining: bool = False


def fingerprint(identity: CacheIdentity) -> bytes:
    """Equal in two processes if they give the same names to blocks."""
    probe = Request(
        "probe",
        range(2 * identity.block_size),
        Stops(0),
        salt="salt",
        adapter=Adapter("adapter", b"weights", ""),
        media=(Media(b"pixels", 1, 2),),
    )
    return identity.prompt_hashes(probe)[-1]


def encode(message: Submit | Cancel | AskSnapshot | Update) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(body).to_bytes(_LENGTH_BYTES) + body


async def receive(reader: asyncio.StreamReader) -> Any:
    """The next message. A closed link raises EOFError or OSError."""
    length = int.from_bytes(await reader.readexactly(_LENGTH_BYTES))
    return pickle.loads(await reader.readexactly(length))


async def expect_secret(reader: asyncio.StreamReader, secret: bytes) -> None:
    async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
        if not compare_digest(await reader.readexactly(len(secret)), secret):
            raise ConnectionRefusedError("the other side does not know the link's secret")

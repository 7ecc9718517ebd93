"""The connection between one router and one worker.

It carries all of their requests, so a whole step's outputs cost one write and one read. A router
connects only to a worker of its own version, and each side then shows its half of a secret.
"""

import asyncio
import logging
import ssl
from collections.abc import Awaitable, Callable
from hmac import compare_digest
from typing import TypeVar

from ..protocol import messages
from ..protocol.hashing import CacheIdentity
from ..protocol.messages import Address, GeneratorAddress, Handshake
from ..protocol.requests import Adapter, Media, Request, Stops
from . import tls
from .codec import pack, unpack

logger = logging.getLogger(__name__)

AddressT = TypeVar("AddressT", bound=Address)
Handler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]

HEARTBEAT_S = 0.5
HANDSHAKE_TIMEOUT_S = 5.0
SAME_VERSION = "install the same version of prefixserve on every node"
LENGTH_BYTES = 8


class Incompatible(RuntimeError):
    """The two sides cannot work together."""


def version_mismatch(worker_id: str, worker_version: int, router_version: int) -> str:
    return (
        f"worker {worker_id} speaks protocol {worker_version}, but the router speaks protocol "
        f"{router_version}; {SAME_VERSION}"
    )


def make_handshake(address: Address) -> Handshake:
    return messages.VERSION, address.worker_id, pack(address)


def read_address(handshake: Handshake, kind: type[AddressT]) -> AddressT:
    version, worker_id, packed = handshake
    if version != messages.VERSION:
        raise Incompatible(version_mismatch(worker_id, version, messages.VERSION))
    address = unpack(packed, kind)
    generates = isinstance(address, GeneratorAddress)
    if generates and address.fingerprint != fingerprint(address.worker_info.identity):
        raise Incompatible(
            f"worker {worker_id} hashes blocks differently from the router; {SAME_VERSION}"
        )
    return address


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


def frame(message: object) -> bytes:
    body = pack(message)
    return len(body).to_bytes(LENGTH_BYTES) + body


async def read_frame(reader: asyncio.StreamReader) -> bytes:
    """The next message, still packed. A closed link raises EOFError or OSError."""
    length = int.from_bytes(await reader.readexactly(LENGTH_BYTES))
    return await reader.readexactly(length)


async def listen(serve: Handler, host: str) -> asyncio.Server:
    """On a free port. It takes no connection before `start_serving`."""
    return await asyncio.start_server(
        serve, host, 0, ssl=tls.context(server=True), start_serving=False
    )


async def connect(
    host: str, port: int, own_secret: bytes, other_secret: bytes
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """Raises EOFError or OSError if the other side is gone, or either secret is wrong."""
    secure = tls.context(server=False)
    try:
        async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
            reader, writer = await asyncio.open_connection(host, port, limit=2**20, ssl=secure)
    except ssl.SSLError as error:
        logger.warning("TLS with %s:%d failed: %s", host, port, error)
        raise
    try:
        writer.write(own_secret)
        await expect_secret(reader, other_secret)
    except BaseException:
        writer.close()
        raise
    return reader, writer


async def expect_secret(reader: asyncio.StreamReader, secret: bytes) -> None:
    async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
        if not compare_digest(await reader.readexactly(len(secret)), secret):
            raise ConnectionRefusedError("the other side does not know the link's secret")

"""The link: the one connection between a router and a worker, and the framing of its messages.

A link carries all of the pair's requests, so a whole step's outputs cost one write and one read. A
router connects only to a worker of its own protocol version, and each side then shows its secret.
Peers and ranks frame their messages in the same way.
"""

import asyncio
import logging
import socket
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
UNREACHABLE_S = 20  # a listener drops a connection whose other side takes no bytes for this long
SAME_VERSION = "install the same version of prefixserve on every node"
LENGTH_BYTES = 8


class Incompatible(RuntimeError):
    """A router and a worker differ in their protocol, or in how they hash blocks."""


def version_mismatch(worker_id: str, worker_version: int, router_version: int) -> str:
    return (
        f"worker {worker_id} speaks protocol {worker_version}, but the router speaks protocol "
        f"{router_version}; {SAME_VERSION}"
    )


def make_handshake(address: Address) -> Handshake:
    """Pack a worker's address so that a router of any version can at least tell the version."""
    return messages.VERSION, address.worker_id, pack(address)


def read_address(handshake: Handshake, kind: type[AddressT]) -> AddressT:
    """Return the address in a handshake, or raise `Incompatible`."""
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
    """Return a hash that is equal in two processes if they hash blocks in the same way."""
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
    """Return a packed message with its length in front."""
    body = pack(message)
    return len(body).to_bytes(LENGTH_BYTES) + body


async def read_frame(reader: asyncio.StreamReader) -> bytes:
    """Return the next message, still packed. A closed link raises EOFError or OSError."""
    length = int.from_bytes(await reader.readexactly(LENGTH_BYTES))
    return await reader.readexactly(length)


async def listen(serve: Handler, host: str) -> asyncio.Server:
    """Open a server on a free port. It accepts no connection before `start_serving`."""
    server = await asyncio.start_server(
        serve, host, 0, ssl=tls.context(server=True), start_serving=False
    )
    # A host that is cut off closes nothing, and TCP alone would try to reach it for 15 minutes.
    # Meanwhile the worker would go on with its requests. Each connection inherits this option.
    server.sockets[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * UNREACHABLE_S)
    return server


async def connect(
    host: str, port: int, own_secret: bytes, other_secret: bytes
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """Open a connection, and exchange secrets.

    Raises EOFError or OSError if the other side is gone, or if either secret is wrong.
    """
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
    """Read the other side's secret, and raise `ConnectionRefusedError` if it is wrong."""
    async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
        if not compare_digest(await reader.readexactly(len(secret)), secret):
            raise ConnectionRefusedError("the other side does not know the link's secret")

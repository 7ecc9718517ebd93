"""The connections over which workers fetch KV pages from each other.

All of this runs on the event loop. The engine's thread only runs the commands below, between steps.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from msgspec import DecodeError

from ...cache.cache import kind_of
from ...cache.pool import STATES, Page
from ...cache.tiers.checksum import CHECKSUM_BYTES, PageChecksum
from ...cache.tiers.copying import PageBatch, Read
from ...cache.tiers.meter import Speed
from ...cache.tiers.peer import PeerTier, ReadFromPeer
from ...common.protocol.errors import Unavailable
from ...common.protocol.hashing import WorkerIdentity
from ...common.protocol.messages import TakeOver, WarmUp
from ...common.protocol.peers import GetHottest, GetPages, Hottest, Peer, PeerRequest, Prefix
from ...common.transport import link
from ...common.transport.codec import unpack
from ...engine.engine import Engine
from ...engine.loop import EngineCommand, EngineLoop

logger = logging.getLogger(__name__)

SPEED = Speed(0.005, 500e6)  # assumed until fetches have been measured
ANSWER_TIMEOUT_S = 15.0
HAND_OVER_TIMEOUT_S = 60.0
_CHUNK_BYTES = 16 << 20
_READ_POLL_S = 0.002
_EXCHANGE_ERRORS = EOFError, OSError, DecodeError, Unavailable, MemoryError

Result = TypeVar("Result")


@dataclass(frozen=True)
class _AddPeerTier(EngineCommand[PeerTier]):
    read: ReadFromPeer

    def run(self, engine: Engine) -> PeerTier:
        tiers = engine.tiers
        tier = PeerTier(tiers.tier_set, tiers.loader, self.read, SPEED, _CHUNK_BYTES)
        tiers.add(tier)
        return tier


@dataclass(frozen=True)
class _ServePages(EngineCommand[list[tuple[list[Page], Read]]]):
    tier: PeerTier
    pages: Sequence[Page]

    def run(self, engine: Engine) -> list[tuple[list[Page], Read]]:
        return self.tier.serve(self.pages)


@dataclass(frozen=True)
class _ListRecentPrefixes(EngineCommand[list[Prefix]]):
    tier: PeerTier
    request: GetHottest

    def run(self, engine: Engine) -> list[Prefix]:
        request = self.request
        return self.tier.recent_prefixes(
            request.index, request.num_successors, request.max_blocks, request.shared_first
        )


@dataclass(frozen=True)
class _CountSpareBlocks(EngineCommand[int]):
    tier: PeerTier

    def run(self, engine: Engine) -> int:
        return self.tier.spare_blocks()


@dataclass(frozen=True)
class _StartHandOver(EngineCommand[Future[None]]):
    tier: PeerTier
    peer: Peer
    prefixes: Sequence[Prefix]

    def run(self, engine: Engine) -> Future[None]:
        return self.tier.take_over(self.peer, self.prefixes)


class Peers:
    """Serves this worker's pages to other workers, and fetches theirs for its peer tier."""

    def __init__(self, loop: EngineLoop, identity: WorkerIdentity) -> None:
        self.open_connections = 0  # how many peers are connected to this worker now
        self._loop = loop
        self._identity = identity

    async def start(self, worker_id: str, host: str) -> Peer:
        """Add the peer tier to the engine, start to listen, and return this worker's address."""
        self._event_loop = asyncio.get_running_loop()
        self._server = await link.listen(self._serve, host)
        port = self._server.sockets[0].getsockname()[1]
        self._address = Peer(worker_id, host, port, secrets.token_bytes(), secrets.token_bytes())
        self._tier = await self._execute(_AddPeerTier(self._read))
        tier_set = self._tier.tier_set
        self._checksum = PageChecksum(self._identity, tier_set.copier.page_bytes)
        self._send_limit = asyncio.Semaphore(tier_set.window_bytes // _CHUNK_BYTES)
        await self._server.start_serving()
        return self._address

    def stop(self) -> None:
        self._server.close()

    async def take_over(self, command: TakeOver) -> None:
        """Load this worker's part of a draining peer's latest conversations."""
        with suppress(Unavailable):  # this worker has stopped too
            max_blocks = await self._execute(_CountSpareBlocks(self._tier))
            request = GetHottest(
                self._checksum.space, command.index, command.num_successors, max_blocks
            )
            await self._load_hottest(command.peer, request)

    async def warm_up(self, command: WarmUp) -> None:
        """Load the peers' shared prefixes, and a new worker's part of their conversations."""
        max_blocks = self._tier.warm_up_blocks() // max(1, len(command.peers))
        request = GetHottest(self._checksum.space, 0, command.fleet_size, max_blocks, True)
        for peer in command.peers:  # in turn, so that a prefix which all have is fetched once
            await self._load_hottest(peer, request)

    async def _load_hottest(self, peer: Peer, request: GetHottest) -> None:
        try:
            async with asyncio.timeout(HAND_OVER_TIMEOUT_S):
                reader, writer = await self._send_request(peer, request)
                with closing(writer):  # the peer stays up while this connection is open
                    prefixes = unpack(await link.read_frame(reader), Hottest).prefixes
                    ended = await self._execute(_StartHandOver(self._tier, peer, prefixes))
                    await asyncio.wrap_future(ended)
        except _EXCHANGE_ERRORS as error:
            logger.warning("Worker %s handed nothing over: %r", peer.worker_id, error)

    async def _execute(self, command: EngineCommand[Result]) -> Result:
        return await asyncio.wrap_future(self._loop.execute(command))

    def _read(self, peer: Peer, pages: Sequence[Page]) -> Future[PageBatch]:
        """Start a fetch on the event loop. The engine's thread calls this."""
        future = asyncio.run_coroutine_threadsafe(self._fetch(peer, pages), self._event_loop)
        future.add_done_callback(lambda _: self._tier.tier_set.wake())
        return future

    async def _send_request(
        self, peer: Peer, request: PeerRequest
    ) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        reader, writer = await link.connect(
            peer.host, peer.port, peer.client_secret, peer.server_secret
        )
        writer.write(link.frame(request))
        return reader, writer

    async def _fetch(self, peer: Peer, pages: Sequence[Page]) -> PageBatch:
        """Return the pages that a peer sends, up to the first that is missing or corrupt.

        There is no timeout here, because the transfer has one and cancels the fetch.
        """
        tier_set = self._tier.tier_set
        memory = tier_set.copier.allocate(kind_of(pages[0]), len(pages))
        received = 0
        began_s = 0.0
        reader, writer = await self._send_request(peer, GetPages(self._checksum.space, list(pages)))
        with closing(writer), suppress(EOFError, OSError):
            for page, row in zip(pages, memory, strict=True):
                checksum = await reader.readexactly(CHECKSUM_BYTES)
                began_s = began_s or time.monotonic()
                row[:] = np.frombuffer(await reader.readexactly(len(row)), np.uint8)
                if checksum != self._checksum.checksum(page, row):
                    cause = f"worker {peer.worker_id} sent it"
                    tier_set.failures.report("A peer's block failed its checksum", cause)
                    break
                received += 1
        return PageBatch(memory, range(received), began_s, time.monotonic())

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Exchange secrets with a peer that has connected, and answer its one request."""
        with closing(writer), suppress(*_EXCHANGE_ERRORS):
            await link.expect_secret(reader, self._address.client_secret)
            writer.write(self._address.server_secret)
            self.open_connections += 1
            try:
                await self._answer(reader, writer)
            except TimeoutError:
                writer.transport.abort()  # an orderly close would wait for the peer to read
            finally:
                self.open_connections -= 1

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async with asyncio.timeout(ANSWER_TIMEOUT_S) as deadline:
            request = unpack(await link.read_frame(reader), GetPages | GetHottest)
            if request.space != self._checksum.space:  # the peer's KV has other bits
                return
            if isinstance(request, GetHottest):
                prefixes = await self._execute(_ListRecentPrefixes(self._tier, request))
                writer.write(link.frame(Hottest(prefixes)))
                deadline.reschedule(self._event_loop.time() + HAND_OVER_TIMEOUT_S)
                await reader.read(1)  # the peer hangs up when it has fetched them
                return
            groups = len(self._tier.tier_set.cache.block_map)
            if not all(STATES <= group < groups for _, group in request.pages):
                return
            async with self._send_limit:
                chunks = await self._execute(_ServePages(self._tier, request.pages))
                try:
                    await self._send_pages(chunks, writer)
                finally:
                    for _, read in chunks:
                        read.cancel()

    async def _send_pages(
        self, chunks: Sequence[tuple[list[Page], Read]], writer: asyncio.StreamWriter
    ) -> None:
        """Send each page after its checksum, up to the first page that could not be read."""
        for pages, read in chunks:
            while not read.done():
                await asyncio.sleep(_READ_POLL_S)
            batch = read.result()
            for page, row in zip(pages, batch.rows, strict=False):
                writer.write(self._checksum.checksum(page, batch.memory[row]))
                writer.write(batch.memory[row].data)
                await writer.drain()
            if len(batch.rows) < len(pages):
                return

"""KV between workers: each serves its pages, and fetches those of others."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np
from msgspec import DecodeError

from ..cache.cache import kind_of
from ..cache.pool import Page
from ..cache.tiers.checksum import CHECKSUM_BYTES, PageChecksum
from ..cache.tiers.copying import PageBatch, Read, Source
from ..cache.tiers.meter import Speed
from ..cache.tiers.tiers import Tiers
from ..common.protocol.errors import Unavailable
from ..common.protocol.events import PEER
from ..common.protocol.hashing import WorkerIdentity
from ..common.protocol.messages import TakeOver
from ..common.protocol.peers import GetHottest, GetPages, Hottest, Peer
from ..common.transport import link
from ..common.transport.codec import unpack
from ..engine.loop import EngineLoop

logger = logging.getLogger(__name__)

SPEED = Speed(0.005, 500e6)  # until it is measured
ANSWER_TIMEOUT_S = 15.0
HAND_OVER_TIMEOUT_S = 60.0
_CHUNK_BYTES = 16 << 20
_PART_POLL_S = 0.002
_LOST = EOFError, OSError, DecodeError, Unavailable, MemoryError


class Peers:
    """It lives on the event loop. The engine's thread only copies pages, between steps."""

    def __init__(self, loop: EngineLoop, identity: WorkerIdentity) -> None:
        self.askers = 0  # connections that are open now
        self._loop, self._identity = loop, identity

    async def start(self, worker_id: str, host: str) -> Peer:
        self._event_loop = asyncio.get_running_loop()
        self._server = await link.listen(self._serve, host)
        port = self._server.sockets[0].getsockname()[1]
        self._own = Peer(worker_id, host, port, secrets.token_bytes(), secrets.token_bytes())
        await self._call(self._join)
        await self._server.start_serving()
        return self._own

    def stop(self) -> None:
        self._server.close()

    async def take_over(self, command: TakeOver) -> None:
        try:
            room = await self._call(Tiers.spare_blocks)
            async with asyncio.timeout(HAND_OVER_TIMEOUT_S):
                question = GetHottest(self._checksum.space, command.index, command.shares, room)
                reader, writer = await self._ask(command.peer, question)
                with closing(writer):
                    prefixes = unpack(await link.read_frame(reader), Hottest).prefixes
                    taken = await self._call(methodcaller("take_over", command.peer, prefixes))
                    await asyncio.wrap_future(taken)
        except _LOST as error:
            logger.warning("Worker %s handed nothing over: %r", command.peer.worker_id, error)

    def _join(self, tiers: Tiers) -> None:
        copier = tiers.places.copier
        self._allocate, self._wake = copier.allocate, tiers.wake
        self._failures = tiers.places.failures
        self._checksum, self._groups = (
            PageChecksum(self._identity, copier.page_bytes),
            len(tiers.cache.block_map),
        )
        self._turns = asyncio.Semaphore(tiers.places.window // _CHUNK_BYTES)
        tiers.join_peers(self._source_at, SPEED)

    async def _call(self, work: Callable[[Any], Any]) -> Any:
        return await asyncio.wrap_future(self._loop.call(work))

    def _source_at(self, peer: Peer) -> Source:
        return Source(PEER, partial(self._read, peer), _CHUNK_BYTES, peer.worker_id)

    def _read(self, peer: Peer, pages: Sequence[Page]) -> Future[PageBatch]:
        future = asyncio.run_coroutine_threadsafe(self._fetch(peer, pages), self._event_loop)
        future.add_done_callback(lambda _: self._wake())
        return future

    async def _ask(
        self, peer: Peer, question: object
    ) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        reader, writer = await link.connect(
            peer.host, peer.port, peer.client_secret, peer.server_secret
        )
        writer.write(link.frame(question))
        return reader, writer

    async def _fetch(self, peer: Peer, pages: Sequence[Page]) -> PageBatch:
        """The transfer has the deadline, and cancels this."""
        memory, count, began_s = self._allocate(kind_of(pages[0]), len(pages)), 0, 0.0
        reader, writer = await self._ask(peer, GetPages(self._checksum.space, list(pages)))
        with closing(writer), suppress(EOFError, OSError):
            for page, row in zip(pages, memory, strict=True):
                checksum = await reader.readexactly(CHECKSUM_BYTES)
                began_s = began_s or time.monotonic()
                row[:] = np.frombuffer(await reader.readexactly(len(row)), np.uint8)
                if checksum != self._checksum.checksum(page, row):
                    sender = f"worker {peer.worker_id} sent it"
                    self._failures.report("A peer's block failed its checksum", sender)
                    break
                count += 1
        return PageBatch(memory, range(count), began_s, time.monotonic())

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(*_LOST):
            await link.expect_secret(reader, self._own.client_secret)
            writer.write(self._own.server_secret)
            self.askers += 1
            try:
                await self._answer(reader, writer)
            except TimeoutError:
                writer.transport.abort()  # closing would wait for it to read
            finally:
                self.askers -= 1

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async with asyncio.timeout(ANSWER_TIMEOUT_S) as deadline:
            question = unpack(await link.read_frame(reader), GetPages | GetHottest)
            if question.space != self._checksum.space:
                return
            if isinstance(question, GetHottest):
                share = question.index, question.shares, question.most_blocks
                writer.write(link.frame(Hottest(await self._call(methodcaller("hottest", *share)))))
                deadline.reschedule(self._event_loop.time() + HAND_OVER_TIMEOUT_S)
                await reader.read(1)
            elif all(-1 <= group < self._groups for _, group in question.pages):
                async with self._turns:
                    parts = await self._call(methodcaller("export", question.pages))
                    try:
                        await self._send(parts, writer)
                    finally:
                        for _, read in parts:
                            read.cancel()

    async def _send(
        self, parts: Sequence[tuple[list[Page], Read]], writer: asyncio.StreamWriter
    ) -> None:
        for pages, read in parts:
            while not read.done():
                await asyncio.sleep(_PART_POLL_S)
            memory, rows = read.result()[:2]
            for page, row in zip(pages, rows, strict=False):
                writer.write(self._checksum.checksum(page, memory[row]))
                writer.write(memory[row].data)
                await writer.drain()
            if len(rows) < len(pages):
                return

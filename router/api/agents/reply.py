"""Sends an answer as blocks of reasoning, text and tool calls, whole or as named events."""

import asyncio
import logging
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, Literal

from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Send

from ....workers.common.protocol.errors import RequestError
from ...frontend.events import CallStart, Choice, Finish, Reasoning, Text
from ...frontend.generation import Generation
from ..errors import UNEXPECTED
from ..generating import Reply
from ..server.body import off_loop_if_large
from ..server.responses import EventStream, json_response, named_event

logger = logging.getLogger(__name__)

KEEP_ALIVE_S = 5.0

Json = dict[str, Any]


@dataclass(slots=True)
class ContentBlock:
    """A run of reasoning or text, or one tool call, within an answer."""

    index: int
    kind: Literal["reasoning", "text", "call"]
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    cut: bool = False  # whether the length limit ended it

    @property
    def text(self) -> str:
        return "".join(self.pieces)


@dataclass(frozen=True, slots=True)
class ReplyOptions:
    """What a request asks of its reply."""

    streams: bool
    shows_reasoning: bool
    only_warms: bool  # The prompt is computed for the cache, and its one token is discarded.


class BlockReply(Reply):
    """Groups an answer into blocks. A subclass gives its protocol's events for each stage.

    A stream starts with the first token, or with the first keep-alive if that comes sooner. Until
    then a failure gets its true HTTP status.
    """

    def __init__(self, generation: Generation, options: ReplyOptions) -> None:
        super().__init__(generation, options.streams)
        self._reply_options = options
        self._blocks: list[ContentBlock] = []
        self._stop_string: str | None = None
        self._finish: str | None = None
        self._started = False
        self._quiet = False  # nothing has been sent since the keep-alive timer was set
        self._writing = asyncio.Lock()

    @abstractmethod
    def _whole(self) -> Json:
        """Return the body of a response that is not streamed."""

    @abstractmethod
    def _began(self) -> Iterable[Json]:
        """Return the events that start a stream."""

    @abstractmethod
    def _opened(self, block: ContentBlock) -> Iterable[Json]:
        """Return the events that start a block."""

    @abstractmethod
    def _grew(self, block: ContentBlock, text: str) -> Iterable[Json]:
        """Return the events that add `text` to the open block."""

    @abstractmethod
    def _closed(self, block: ContentBlock) -> Iterable[Json]:
        """Return the events that end a block."""

    @abstractmethod
    def _waiting(self) -> Iterable[Json]:
        """Return the events that keep a quiet stream alive."""

    @abstractmethod
    def _ended(self) -> Iterable[Json]:
        """Return the events that end a successful stream."""

    @abstractmethod
    def _failed(self, error: RequestError) -> Iterable[Json]:
        """Return the events that end a stream with `error`."""

    def _received(self, choice: Choice) -> None:
        """See the tokens of the answer's next piece, before its events."""

    def _encoded(self, events: Iterable[Json]) -> bytes:
        return b"".join(map(named_event, events))

    def _whole_response(self, choices: list[Choice]) -> Response:
        for _ in self._read(choices):  # builds the blocks; the events are not needed
            pass
        return json_response(self._whole(), self._own_headers())

    async def _stream(self, http: HttpRequest, send: Send) -> None:
        stream = EventStream(send)
        keeper = asyncio.create_task(self._keep_alive(stream))
        try:
            async with aclosing(self._generation.stream()) as pieces:
                async for choices in pieces:
                    await self._write(stream, self._read(choices))
            # The last event can repeat or store much of the request.
            ending: list[Json] = await off_loop_if_large(http, list, self._ended())
        except Exception as error:
            if not self._started:
                raise
            if not isinstance(error, RequestError):
                logger.exception("The stream of %s failed", self._generation.id)
            ending = list(self._failed(error if isinstance(error, RequestError) else UNEXPECTED))
        finally:
            keeper.cancel()
        await self._write(stream, ending, last=True)

    async def _keep_alive(self, stream: EventStream) -> None:
        while True:
            self._quiet = True
            await asyncio.sleep(KEEP_ALIVE_S)
            if self._quiet:
                await self._write(stream, self._waiting())

    async def _write(self, stream: EventStream, events: Iterable[Json], last: bool = False) -> None:
        async with self._writing:
            if not self._started:
                self._started = True
                await stream.start(self._own_headers())
                await stream.write(self._encoded(self._began()))
            if data := self._encoded(events):
                self._quiet = False
                await stream.write(data, last)

    def _read(self, choices: list[Choice]) -> Iterator[Json]:
        """Add the first choice's new output to the blocks, and yield the stream's events."""
        for choice in choices:
            if choice.index:  # the config's default may ask for more answers
                continue
            self._stop_string = choice.stop_string
            if self._reply_options.only_warms:
                self._finish = "length"
                usage = self._generation.usage
                usage.completion_tokens = usage.reasoning_tokens = 0
                continue
            self._received(choice)
            for event in choice.events:
                if isinstance(event, Reasoning) and not self._reply_options.shows_reasoning:
                    continue
                if isinstance(event, Finish):
                    self._finish = event.reason
                    yield from self._close()
                elif isinstance(event, CallStart):
                    yield from self._open(
                        ContentBlock(len(self._blocks), "call", event.id, event.name)
                    )
                else:
                    if isinstance(event, (Text, Reasoning)):
                        yield from self._turn_to("text" if isinstance(event, Text) else "reasoning")
                    self._blocks[-1].pieces.append(event.text)
                    yield from self._grew(self._blocks[-1], event.text)

    def _turn_to(self, kind: Literal["reasoning", "text"]) -> Iterator[Json]:
        """Open a block of this kind, unless the open block is one already."""
        if not self._blocks or self._blocks[-1].kind != kind:
            yield from self._open(ContentBlock(len(self._blocks), kind))

    def _open(self, block: ContentBlock) -> Iterator[Json]:
        yield from self._close()
        self._blocks.append(block)
        yield from self._opened(block)

    def _close(self) -> Iterator[Json]:
        if self._blocks:
            self._blocks[-1].cut = self._finish == "length"
            yield from self._closed(self._blocks[-1])

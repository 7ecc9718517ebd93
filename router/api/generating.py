"""What the generating routes of every protocol share: reading a request and sending a reply."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any, ClassVar, TypeVar

from pydantic import Field
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ...configs.api import Parameters
from ...workers.common.executors import TEXT_EXECUTOR
from ...workers.common.protocol.errors import aborted
from ...workers.common.protocol.outputs import Output
from ...workers.common.protocol.requests import Request
from ..frontend import fingerprint
from ..frontend.conversation import Conversation
from ..frontend.events import Choice
from ..frontend.generation import Generation
from ..frontend.model import GeneratingModel
from ..frontend.options.options import Caller, Options
from ..frontend.options.validation import Shape, Strict
from ..log_context import current_log_context
from .context import context_of
from .server.body import RequestId, read_body
from .server.responses import unless_disconnected
from .server.uploads import upload_of
from .tenants.metering import usage_of

_INLINE_TOKENS = 4096  # A non-streamed reply with more tokens is built off the event loop.
_TOKENS_PER_CHOICE = 32  # Building a choice costs as much as this many further tokens.


class Envelope(Strict):
    """The fields that every generating route takes, besides the sampling parameters."""

    id_prefix: ClassVar[str]

    model: str | None = Field(
        None, description="The model's name. By default, the first model that generates."
    )
    stream: bool | None = None
    cache_salt: str | None = Field(
        None, description="Requests share cached KV and drafts only if their salts are equal."
    )
    request_id: RequestId | None = None

    def option_names(self) -> dict[str, str]:
        """Map our option names to this protocol's field names, for use in error messages."""
        return {}


class Body(Envelope, Parameters):
    """The body of a route that takes the sampling parameters as its own fields."""


Given = TypeVar("Given", bound=Envelope)


async def read_generation(
    http: HttpRequest, shape: type[Given]
) -> tuple[Given, GeneratingModel, Caller]:
    """Read a generating request's body, and return it with its model and its caller."""
    arrival = time.monotonic()
    context = context_of(http)
    body = await read_body(http, shape)
    log_context = current_log_context()
    request_id = shape.id_prefix + log_context.own_id
    log_context.own_id = request_id
    shown_id = shape.id_prefix + body.request_id if body.request_id else ""
    caller = Caller(
        request_id,
        context.settings.limits,
        http.state.tenant,
        http.state.salt,
        arrival,
        body.option_names(),
        shown_id,
    )
    model = await context.generating_model(body.model)
    log_context.model = model.name
    http.state.model = model
    return body, model, caller


def given_as(shape: type[Shape], body: Strict, **translated: Any) -> Shape:
    """Build a `shape` from the fields that the client set in `body`, and from `translated`.

    Nothing is validated again, since the fields were validated as part of `body`.
    """
    given = {
        name: getattr(body, name) for name in body.model_fields_set & shape.model_fields.keys()
    }
    return _blank(shape).model_copy(update=given | translated)


@cache
def _blank(shape: type[Strict]) -> Any:
    return shape.model_construct()


async def chat(
    http: HttpRequest,
    model: GeneratingModel,
    conversation: Conversation,
    options: Options,
    caller: Caller,
) -> Generation:
    """Prepare a chat's generation, and give up if the client disconnects meanwhile."""
    return await unless_disconnected(http, model.chat(conversation, options, caller))


class Reply(Response, ABC):
    """A response that runs a generation while it is sent, and stops it if the client leaves.

    Each protocol's subclass formats the whole response and the stream.
    """

    shows_aborts = False  # whether the protocol has a finish reason for an aborted answer

    def __init__(self, generation: Generation, streams: bool) -> None:
        super().__init__()
        self._generation = generation
        self._streams = streams
        self._fingerprint = ""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = HttpRequest(scope, receive)
        self._fingerprint = await http.state.model.fingerprint()
        if upload := upload_of(scope):
            upload.release()
        if usage := usage_of(scope):
            usage.reserve(self._generation.usage.prompt_tokens)
            self._generation.on_output = usage.count
        if not self.shows_aborts:
            self._generation.on_output = partial(_fail_if_aborted, self._generation.on_output)
        http.state.dispatched = True
        work = self._stream if self._streams else self._gather
        with suppress(ClientDisconnect):
            await unless_disconnected(http, work(http, send))

    async def _gather(self, http: HttpRequest, send: Send) -> None:
        choices = await self._generation.gather()
        if self._is_large(choices):
            response = await TEXT_EXECUTOR.run(
                self._generation.tenant.id, self._whole_response, choices
            )
        else:
            response = self._whole_response(choices)
        await response(http.scope, http.receive, send)

    def _is_large(self, choices: list[Choice]) -> bool:
        tokens = self._generation.usage.completion_tokens + _TOKENS_PER_CHOICE * len(choices)
        return tokens > _INLINE_TOKENS

    @abstractmethod
    def _whole_response(self, choices: list[Choice]) -> Response:
        """Format the finished choices as one response. This may run on another thread."""

    @abstractmethod
    async def _stream(self, http: HttpRequest, send: Send) -> None:
        """Run the generation, and send it as server-sent events."""

    def _own_headers(self) -> dict[str, str]:
        """Return the `x-` headers that prefixserve adds to a reply of any protocol."""
        generation = self._generation
        # The weights may have been updated while the request waited.
        version, dot, rest = self._fingerprint.partition(".")
        answered_by = (generation.model_version or version) + dot + rest
        headers = {"x-worker-id": generation.worker_id, fingerprint.HEADER: answered_by}
        if generation.unenforced:
            headers["x-unenforced-keywords"] = ", ".join(generation.unenforced)
        return headers


def _fail_if_aborted(
    on_output: Callable[[Request, Output], None] | None, request: Request, output: Output
) -> None:
    if on_output:
        on_output(request, output)
    if output.finished and any(delta.finish_reason == "abort" for delta in output.deltas):
        raise aborted()

"""How any protocol's request reaches the front end, and how its answer leaves."""

import time
from abc import ABC, abstractmethod
from contextlib import suppress
from functools import cache
from typing import Any, ClassVar, TypeVar

from pydantic import Field
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ...configs.api import Parameters
from ...workers.common.executors import TEXT_EXECUTOR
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

_INLINE_TOKENS = 4096  # a whole reply with more is built off the event loop
_TOKENS_PER_CHOICE = 32  # what a choice costs to build besides its tokens


class Body(Strict, Parameters):
    id_prefix: ClassVar[str]

    model: str | None = Field(None, description="By default the first that generates.")
    stream: bool | None = None
    cache_salt: str | None = Field(None, description="Only equal salts share cache and drafts.")
    request_id: RequestId | None = None

    def option_names(self) -> dict[str, str]:
        """This protocol's own names for options, for errors."""
        return {}


Given = TypeVar("Given", bound=Body)


async def read_generation(
    http: HttpRequest, shape: type[Given]
) -> tuple[Given, GeneratingModel, Caller]:
    arrival, context = time.monotonic(), context_of(http)
    body = await read_body(http, shape)
    log_context, limits = current_log_context(), context.settings.limits
    log_context.own_id = id = shape.id_prefix + log_context.own_id
    shown_id = shape.id_prefix + body.request_id if body.request_id else ""
    tenant, salt = http.state.tenant, http.state.salt
    caller = Caller(id, limits, tenant, salt, arrival, body.option_names(), shown_id)
    model = await context.generating_model(body.model)
    log_context.model = model.name
    http.state.model = model
    return body, model, caller


def given_as(shape: type[Shape], body: Strict, **translated: Any) -> Shape:
    """The fields of `shape` that the client gave. They have been validated as part of `body`."""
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
    return await unless_disconnected(http, model.chat(conversation, options, caller))


class Reply(Response, ABC):
    """Runs a generation as it is sent, and stops it if the client leaves."""

    def __init__(self, generation: Generation, streams: bool) -> None:
        super().__init__()
        self._generation, self._streams = generation, streams
        self._fingerprint = ""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = HttpRequest(scope, receive)
        self._fingerprint = await http.state.model.fingerprint()
        if upload := upload_of(scope):
            upload.release()
        if ticket := usage_of(scope):
            ticket.reserve(self._generation.usage.prompt_tokens)
            self._generation.on_output = ticket.count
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
    def _whole_response(self, choices: list[Choice]) -> Response: ...

    @abstractmethod
    async def _stream(self, http: HttpRequest, send: Send) -> None: ...

    def _own_headers(self) -> dict[str, str]:
        generation = self._generation
        headers = {"x-worker-id": generation.worker_id, fingerprint.HEADER: self._fingerprint}
        if generation.unenforced:
            headers["x-unenforced-keywords"] = ", ".join(generation.unenforced)
        return headers

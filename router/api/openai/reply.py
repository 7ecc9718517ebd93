"""Sends the choices of a chat or a completion, whole or as a stream of chunks."""

import logging
import time
from abc import abstractmethod
from contextlib import aclosing
from typing import Any

from msgspec import to_builtins
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Send

from ....workers.common.executors import TEXT_EXECUTOR, raise_if_cancelled
from ....workers.common.protocol.errors import RequestError
from ...frontend.events import Choice, Prompt
from ...frontend.generation import Generation
from ...frontend.model import GeneratingModel
from ...frontend.options.options import StreamOptions
from ..errors import UNEXPECTED
from ..generating import Reply
from ..server.responses import EventStream, event, json_fragment, json_response
from .errors import error_body
from .logprobs import prompt_logprobs

logger = logging.getLogger(__name__)

# A chunk with logprobs for more tokens than this is built off the event loop. A client that has
# fallen behind gets many tokens at once.
_INLINE_TOKENS = 256
# So is a whole reply that repeats more prompt tokens than this.
_INLINE_ECHOES = 2**16
_NO_OPTIONS = StreamOptions.model_construct()


class ChoicesReply(Reply):
    """The base of the chat and completions replies.

    Nothing is sent before the first output, so any earlier failure gets its true HTTP status.
    """

    shows_aborts = True

    def __init__(
        self, model: GeneratingModel, generation: Generation, streams: bool, object: str
    ) -> None:
        super().__init__(generation, streams)
        self._tokenizer = model.tokenizer
        self._eos_ids = model.end_token_ids
        self._options = generation.options
        self._logprobs = generation.options.logprobs
        self._scored = self._logprobs or self._options.prompt_logprobs is not None  # any logprobs
        self._scored_before: set[int] = set()  # the choices whose first chunk has been built
        self._token_ids = generation.options.return_token_ids
        stream_options = generation.options.stream_options or _NO_OPTIONS
        self._usage_at_end = stream_options.include_usage
        self._usage_always = stream_options.continuous_usage_stats
        self._envelope: dict[str, Any] = {
            "id": generation.id,
            "created": int(time.time()),
            "model": model.name,
            "object": object,
        }
        # Top-level fields that go only into a whole response or the first chunk.
        self._opening: dict[str, Any] | None = None

    @abstractmethod
    def _fields(self, choice: Choice) -> dict[str, Any] | None:
        """Return the route's own fields of a choice, or None if there is nothing to send yet."""

    def _of_prompt(self, prompt: Prompt) -> dict[str, Any]:
        """Return the prompt's token ids and logprobs, where the request asked for them."""
        fields: dict[str, Any] = {"prompt_token_ids": prompt.token_ids} if self._token_ids else {}
        if (count := self._options.prompt_logprobs) is not None:
            fields["prompt_logprobs"] = prompt_logprobs(self._tokenizer, count, prompt)
        return fields

    def _is_large(self, choices: list[Choice]) -> bool:
        if self._scored or super()._is_large(choices):
            return True
        echoes = self._token_ids or self._options.echo
        return bool(echoes) and self._generation.usage.prompt_tokens * len(choices) > _INLINE_ECHOES

    def _whole_response(self, choices: list[Choice]) -> Response:
        written = [json_fragment(self._choice(choice)) for choice in choices]
        content = {"choices": written, "usage": self._usage()}
        return json_response(self._envelope | content | (self._opening or {}), self._own_headers())

    async def _stream(self, http: HttpRequest, send: Send) -> None:
        stream = EventStream(send)
        async with aclosing(self._generation.stream()) as pieces:
            choices = await anext(pieces)
            chunks = await self._scored_chunks(choices) if self._scored else self._chunks(choices)
            await stream.start(self._own_headers())
            await stream.write(chunks)
            try:
                async for choices in pieces:
                    if self._scored:
                        chunks = await self._scored_chunks(choices)
                    else:
                        chunks = self._chunks(choices)
                    if chunks:
                        await stream.write(chunks)
                ending = self._usage_chunk()
            except RequestError as error:
                ending = event(error_body(error))
            except Exception:
                logger.exception("The stream of %s failed", self._generation.id)
                ending = event(error_body(UNEXPECTED))
            await stream.write(ending + b"data: [DONE]\n\n", last=True)

    async def _scored_chunks(self, choices: list[Choice]) -> bytes:
        """Build chunks that have logprobs, on a thread if there are many.

        A choice's first chunk may hold a whole prompt's logprobs.
        """
        new = [each for each in choices if each.index not in self._scored_before]
        self._scored_before.update(each.index for each in new)
        tokens = sum(len(each.token_ids) for each in choices)
        if tokens + sum(len(each.prompt.logprobs or ()) for each in new) <= _INLINE_TOKENS:
            return self._chunks(choices)
        return await TEXT_EXECUTOR.run(self._generation.tenant.id, self._chunks, choices)

    def _chunks(self, choices: list[Choice]) -> bytes:
        chunks = []
        chunk = self._envelope  # overwritten rather than copied, since this runs for each token
        for choice in choices:
            if fields := self._choice(choice):
                chunk["choices"] = [fields]
                if self._usage_always:
                    chunk["usage"] = self._usage()
                chunks.append(event(chunk | self._opening if self._opening else chunk))
                self._opening = None
        return b"".join(chunks)

    def _usage_chunk(self) -> bytes:
        if not self._usage_at_end:
            return b""
        return event(self._envelope | {"choices": [], "usage": self._usage()})

    def _choice(self, choice: Choice) -> dict[str, Any] | None:
        if self._scored:
            raise_if_cancelled()
        if fields := self._fields(choice):
            fields["index"] = choice.index
            if choice.finish_reason:
                fields["stop_reason"] = choice.stop_reason(
                    self._options.stop_token_ids, self._eos_ids, self._options.ignore_eos
                )
                if self._shows_versions(choice):
                    fields["weight_versions"] = to_builtins(choice.weight_versions)
            if self._token_ids:
                fields["token_ids"] = choice.token_ids
            if choice.score is not None:
                fields["score"] = choice.score
        return fields

    def _shows_versions(self, choice: Choice) -> bool:
        """Whether the client is a trainer, or the fingerprint header does not say enough."""
        if choice.weight_versions is None:
            return False
        began_with = self._generation.model_version
        changed = any(span.model_version != began_with for span in choice.weight_versions)
        return changed or bool(self._token_ids)

    def _usage(self) -> dict[str, Any]:
        usage = self._generation.usage
        fields: dict[str, Any] = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }
        details = {"reasoning_tokens": usage.reasoning_tokens} if usage.reasoning_tokens else {}
        if self._generation.options.prediction:
            details |= {
                "accepted_prediction_tokens": usage.accepted_prediction_tokens,
                "rejected_prediction_tokens": usage.rejected_prediction_tokens,
            }
        if details:
            fields["completion_tokens_details"] = details
        return fields

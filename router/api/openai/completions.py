"""POST /v1/completions"""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, cast

from fastapi import APIRouter
from pydantic import Field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from ....configs.api import Count, Many
from ....workers.common.protocol.errors import InvalidRequest
from ...frontend.events import Choice
from ...frontend.generation import Generation
from ...frontend.model import GeneratingModel
from ...frontend.options.options import Options
from ...frontend.options.unsupported import Unsupported
from ..generating import read_generation
from ..openapi import documented
from ..server.responses import unless_disconnected
from .bodies import GenerationBody
from .logprobs import TextLogprobs
from .reply import ChoicesReply
from .schemas import Completion

router = APIRouter()


class CompletionBody(GenerationBody):
    id_prefix = "cmpl-"

    prompt: str | Many[int] | Many[str] | Many[Many[int]]
    logprobs: int | None = Field(
        None, ge=0, description="The number of alternatives to return for each token."
    )
    echo: bool | None = None
    best_of: Count | None = Field(None, description="If given, this must equal `n`.")
    suffix: Literal[""] | None = None
    prompt_embeds: Annotated[Any, Unsupported("a prompt is text or token ids")] = None

    def prompts(self) -> Sequence[str | list[int]]:
        """Return `prompt` as a list of prompts, each a text or token ids."""
        if isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int):
            return [cast(str | list[int], self.prompt)]
        return cast(list[str] | list[list[int]], self.prompt)

    def as_options(self, **translated: Any) -> Options:
        if self.logprobs is not None:
            translated |= {"logprobs": True, "top_logprobs": self.logprobs}
        return super().as_options(**translated)

    def option_names(self) -> dict[str, str]:
        return super().option_names() | {"top_logprobs": "logprobs"}


@router.post("/v1/completions", **documented(CompletionBody, Completion, streams=True))
async def create_completion(http: HttpRequest) -> Response:
    """Continue one or more prompts, with no chat template."""
    body, model, caller = await read_generation(http, CompletionBody)
    work = model.complete(body.prompts(), body.as_options(), caller)
    generation = await unless_disconnected(http, work)
    if body.best_of not in (None, generation.n):
        raise InvalidRequest(
            f"best_of is {body.best_of}, but it must equal n; see use_beam_search.", "best_of"
        )
    return CompletionReply(model, generation, bool(body.stream))


class CompletionReply(ChoicesReply):
    """The reply of /v1/completions."""

    def __init__(self, model: GeneratingModel, generation: Generation, streams: bool) -> None:
        super().__init__(model, generation, streams, "text_completion")
        # The choices that have had output, each with its logprobs if those were asked for.
        self._begun: dict[int, TextLogprobs | None] = {}

    def _fields(self, choice: Choice) -> dict[str, Any] | None:
        text = choice.text
        finish = choice.finish_reason
        logprobs = None
        opening: dict[str, Any] = {}
        if choice.index not in self._begun:
            text = choice.prompt.text + text
            self._begun[choice.index] = self._columns(choice)
            opening = self._of_prompt(choice.prompt)
        if columns := self._begun[choice.index]:
            columns.add(choice.token_ids, choice.logprobs or ())
            logprobs = columns.take()
        elif not (text or finish or opening or self._token_ids):
            return None
        return {"text": text, "logprobs": logprobs, "finish_reason": finish, **opening}

    def _columns(self, choice: Choice) -> TextLogprobs | None:
        if not self._logprobs:
            return None
        columns = TextLogprobs(self._tokenizer, self._options)
        prompt = choice.prompt
        if self._options.echo:
            columns.add_prompt(prompt.text, prompt.token_ids, prompt.logprobs or ())
        return columns

"""POST /v1/completions"""

import asyncio
from collections.abc import Sequence
from typing import Any, cast

from fastapi import APIRouter
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from ...workers.protocol.errors import InvalidRequest
from ...workers.protocol.outputs import Delta, Prefill
from .checks import check_bound, check_count
from .job import Job
from .logprobs import TextLogprobs
from .openapi import documented
from .reply import Reply
from .responses import Completion
from .schemas import CompletionBody

router = APIRouter()


@router.post("/v1/completions", **documented(CompletionBody, Completion, streams=True))
async def create_completion(http: HttpRequest) -> Response:
    job = await Job.read(http, CompletionBody, "cmpl")
    return Reply(http, job, await asyncio.to_thread(Completions, job))


class Completions:
    def __init__(self, job: Job[CompletionBody]) -> None:
        body, given = job.body, _prompts(job.body)
        check_count("prompt", len(given), job.limits.inputs)
        check_bound("logprobs", body.logprobs or 0, job.model.settings.bounds.logprobs)
        if body.best_of not in (None, body.n or 1):
            raise InvalidRequest(
                f"best_of is {body.best_of}, but it must equal n; see use_beam_search.", "best_of"
            )
        prompts = [
            job.tokenize(prompt, f"prompt[{at}]" if len(given) > 1 else "prompt", templated=False)
            if isinstance(prompt, str)
            else prompt
            for at, prompt in enumerate(given)
        ]
        grammar = job.grammar().of_completion(body)
        self._job = job
        self.requests = job.requests(prompts, "prompt", grammar, body.logprobs, bool(body.echo))
        self._echoes = [
            self._echo(prompt, len(request.prompt) < len(tokens), request.prompt)
            for prompt, tokens, request in zip(given, prompts, self.requests, strict=True)
        ]

    def envelope(self) -> dict[str, Any]:
        return {"object": "text_completion"}

    def opening(self) -> dict[str, Any]:
        return {}

    def writer(self, prompt: int, prefill: Prefill | None) -> "TextWriter":
        return TextWriter(self._job, self.requests[prompt].prompt, self._echoes[prompt], prefill)

    def _echo(self, given: str | list[int], truncated: bool, tokens: Sequence[int]) -> str:
        if not self._job.body.echo:
            return ""
        if isinstance(given, str) and not truncated:
            return given
        return self._job.model.tokenizer.decode(list(tokens))


class TextWriter:
    def __init__(
        self, job: Job[CompletionBody], prompt: Sequence[int], echo: str, prefill: Prefill | None
    ) -> None:
        self._body, self._echo = job.body, echo
        self._unsent = {"prompt_token_ids": prompt} if job.body.return_token_ids else {}
        self._logprobs = None if job.body.logprobs is None else TextLogprobs(job.model.tokenizer)
        if self._logprobs and job.body.echo:
            assert prefill is not None, "it comes with a request's first output"
            self._logprobs.add_prompt(echo, prompt, prefill.logprobs or ())

    def write(self, delta: Delta) -> dict[str, Any] | None:
        text, finish, logprobs = self._echo + delta.text, delta.finish_reason, None
        if self._logprobs:
            self._logprobs.add(delta.token_ids, delta.logprobs or ())
            logprobs = self._logprobs.take()
        elif not (text or finish or self._body.return_token_ids):
            return None
        choice = {"text": text, "logprobs": logprobs, "finish_reason": finish, **self._unsent}
        self._echo, self._unsent = "", {}
        return choice


def _prompts(body: CompletionBody) -> Sequence[str | list[int]]:
    if isinstance(body.prompt, str) or not body.prompt or isinstance(body.prompt[0], int):
        return [cast(str | list[int], body.prompt)]
    return cast(list[str] | list[list[int]], body.prompt)

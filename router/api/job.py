"""One HTTP request on its way to becoming workers' requests."""

import secrets
import time
from dataclasses import dataclass, replace
from typing import Generic, Self

from starlette.requests import Request as HttpRequest

from ...configs.api import Limits
from ...workers.protocol.card import WorkerCard
from ...workers.protocol.errors import InvalidRequest
from ...workers.protocol.requests import Media, Request
from .access import effective_salt
from .adapters import generating_model
from .body import read_body
from .checks import check_count, check_token_ids
from .context import context_of
from .grammars import Grammar
from .model import GeneratingModel
from .parameters import Given, beams_of, lengths_of, sampling_of, stops_of, with_defaults
from .schemas import text_of
from .vision import last_tokens


@dataclass(frozen=True, slots=True)
class Job(Generic[Given]):
    """Its methods tokenize and compile, so they belong off the event loop."""

    id: str
    body: Given  # with the deployment's defaults
    model: GeneratingModel
    card: WorkerCard
    limits: Limits
    salt: str
    deadline: float | None  # on the monotonic clock

    @classmethod
    async def read(cls, http: HttpRequest, shape: type[Given], id_prefix: str) -> Self:
        arrival, context = time.monotonic(), context_of(http)
        body = await read_body(http, shape)
        model = await generating_model(http, body.model)
        body = with_defaults(body, model)
        return cls(
            f"{id_prefix}-{secrets.token_hex(16)}",
            body,
            model,
            await model.generator.card(),
            context.settings.limits,
            effective_salt(http, body.cache_salt),
            body.timeout and arrival + body.timeout,
        )

    def grammar(self) -> Grammar:
        return Grammar(self.model.tokenizer, self.limits)

    def tokenize(self, text: str, field: str, templated: bool) -> list[int]:
        """A text that is far too long is never tokenized whole, nor are those after it."""
        context = self.card.capacity.context_tokens
        tail = self.model.tokenizer.tail(text, context)
        tokens = self.model.tokenizer.encode_prompt(tail, templated)
        if len(tokens) > context and self.body.truncate_prompt_tokens is None:
            count = f"over {len(tokens)}" if len(tail) < len(text) else len(tokens)
            raise InvalidRequest(
                f"{field} has {count} tokens, but the model's maximum context length is "
                f"{context} tokens.",
                field,
            )
        return tokens

    def requests(
        self,
        prompts: list[list[int]],
        field: str,
        grammar: str | None,
        logprobs: int | None,
        echo: bool = False,
        media: tuple[Media, ...] = (),
    ) -> list[Request]:
        """One for each prompt, all checked before any is sent."""
        body, vocabulary = self.body, self.card.vocabulary
        check_count("n", len(prompts) * (body.n or 1), self.limits.choices, "choices in all")
        if body.max_tokens == 0 and not echo:
            raise InvalidRequest("max_tokens is 0; without echo, the least is 1.", "max_tokens")
        common = Request(
            self.id,
            prompt=(),
            stops=stops_of(body, self.model, self.limits, vocabulary),
            sampling=sampling_of(body, vocabulary),
            beams=beams_of(body, self.model, constrained=grammar is not None),
            logprobs=logprobs,
            prompt_logprobs=echo and logprobs is not None,
            grammar=grammar,
            salt=self.salt,
            adapter=self.model.adapter,
            media=media,
            speculative=body.speculative is not False,
            prediction=self._prediction(),
        )
        if len(prompts) == 1:
            return [self._for_prompt(common, prompts[0], field)]
        return [
            self._for_prompt(self._numbered(common, at), prompt, f"{field}[{at}]")
            for at, prompt in enumerate(prompts)
        ]

    def _numbered(self, common: Request, at: int) -> Request:
        """With a seed, each prompt is answered as if alone. Without one, equal prompts differ."""
        seed = common.sampling.seed + (at if self.body.seed is None else 0)
        return replace(common, id=f"{self.id}-{at}", sampling=replace(common.sampling, seed=seed))

    def _for_prompt(self, common: Request, prompt: list[int], field: str) -> Request:
        capacity = self.card.capacity
        prompt, media = last_tokens(prompt, common.media, len(self._truncated(prompt)))
        if bound := self.model.settings.bounds.prompt_tokens:
            check_count(field, len(prompt), bound, "tokens")
        check_token_ids(field, prompt, self.card.vocabulary)
        room = capacity.most_new_tokens(len(prompt), common.num_sequences)
        least, most = lengths_of(self.body, self.model, room)
        stops = replace(common.stops, min_tokens=least, max_tokens=most)
        request = replace(common, prompt=prompt, media=media, stops=stops)
        try:
            capacity.check(request)
        except InvalidRequest as error:
            item = f"{field}: " if field.endswith("]") else ""
            param = field if error.param == "prompt" else error.param
            raise InvalidRequest(item + error.message, param) from None
        return request

    def _truncated(self, prompt: list[int]) -> list[int]:
        keep = self.body.truncate_prompt_tokens
        if keep == -1:
            answer = 1 if self.body.max_tokens is None else self.body.max_tokens
            room = self.card.capacity.context_tokens - answer
            keep = min(room, self.model.settings.bounds.prompt_tokens or room)
        return prompt if keep is None else prompt[-max(keep, 1) :]

    def _prediction(self) -> tuple[int, ...]:
        if self.body.prediction is None:
            return ()
        most = self.card.capacity.context_tokens
        text = text_of(self.body.prediction.content, separator="")
        return tuple(self.model.tokenizer.encode(text[: 8 * most])[:most])

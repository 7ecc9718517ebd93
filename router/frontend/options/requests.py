"""Builds workers' requests from one API call's prompts and resolved options."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256

from ....configs.api import Limits, RequestSettings
from ....workers.common.executors import raise_if_cancelled
from ....workers.common.protocol.errors import InvalidRequest, TooLong
from ....workers.common.protocol.requests import Adapter, Media, Request, Sampling, ThinkingBudget
from ....workers.common.protocol.worker_info import WorkerInfo
from ..templates.tokenizer import Tokenizer
from .options import Caller, Options
from .sampling import bans_of, beams_of, lengths_of, sampling_of, stops_of
from .validation import check_count, check_token_ids


@dataclass(frozen=True, slots=True)
class RequestBuilder:
    """Builds and validates one call's requests. It tokenizes, so use it off the event loop."""

    options: Options  # with the deployment's defaults
    caller: Caller
    worker_info: WorkerInfo
    settings: RequestSettings
    tokenizer: Tokenizer
    end_token_ids: frozenset[int]
    adapter: Adapter | None

    def tokenize(self, text: str, field: str, templated: bool) -> list[int]:
        """Tokenizes a prompt, and raises `TooLong` if it cannot fit and may not be truncated.

        A text that is far too long is never tokenized whole, nor are the prompts after it.
        """
        raise_if_cancelled()
        context = self.worker_info.capacity.context_tokens
        keeps_start = self.options.truncation_side == "right"
        part = (self.tokenizer.head if keeps_start else self.tokenizer.tail)(text, context)
        special = self.options.add_special_tokens
        tenant = self.caller.tenant.id
        tokens = self.tokenizer.encode_prompt(part, templated, self._salt(), special, tenant)
        if len(tokens) > context and self.options.truncate_prompt_tokens is None:
            count = f"over {len(tokens)}" if len(part) < len(text) else len(tokens)
            raise TooLong(len(tokens), context, f"{field} has {count} tokens.", field)
        return tokens

    def requests(
        self,
        prompts: list[list[int]],
        field: str,
        grammar: str | None,
        media: tuple[Media, ...] = (),
        shown_ids: frozenset[int] = frozenset(),
        thinking: ThinkingBudget | None = None,
    ) -> list[Request]:
        """Returns a request for each prompt. All are validated before any is sent.

        `field` names the prompts in errors. `shown_ids` are special tokens to keep in the output's
        text.
        """
        options = self.options
        limits = self.caller.limits
        vocabulary = self.worker_info.vocabulary
        check_count("n", len(prompts) * (options.n or 1), limits.choices, "choices in all")
        if options.max_tokens == 0 and not options.echo and options.prompt_logprobs is None:
            raise InvalidRequest("max_tokens is 0; without echo, the least is 1.", "max_tokens")
        logprobs = (options.top_logprobs or 0) if options.logprobs else None
        # Both `echo` with logprobs and `prompt_logprobs` ask for the prompt's logprobs.
        prompt_alternatives = {logprobs if options.echo else None, options.prompt_logprobs}
        if options.logprob_token_ids:
            logprobs = len(options.logprob_token_ids)
        if options.skip_special_tokens is False:
            shown_ids |= self.tokenizer.special_ids
        common = Request(
            self.caller.id,
            prompt=(),
            stops=stops_of(options, self.settings, self.end_token_ids, limits, vocabulary),
            sampling=self._sampling(),
            beams=beams_of(options, self.settings, constrained=grammar is not None),
            logprobs=logprobs,
            prompt_logprobs=prompt_alternatives != {None},
            prompt_alternatives=max(count or 0 for count in prompt_alternatives),
            bans=bans_of(options, self.tokenizer, limits, vocabulary),
            grammar=grammar,
            salt=self._salt(),
            tenant=self.caller.tenant,
            priority=options.priority or 0,
            adapter=self.adapter,
            media=media,
            speculative=options.speculative is not False,
            prediction=self._prediction(),
            shown_ids=shown_ids,
            thinking=thinking,
            client_id=self.caller.shown_id or self.caller.id,
        )
        if thinking and common.beams:
            raise InvalidRequest(
                "Beam search cannot keep to a thinking_token_budget; turn one of them off.",
                "use_beam_search",
            )
        _check_copies(common, len(prompts), limits)
        if len(prompts) == 1:
            requests = [self._for_prompt(common, prompts[0], field)]
        else:
            requests = [
                self._for_prompt(self._numbered(common, index), prompt, f"{field}[{index}]")
                for index, prompt in enumerate(prompts)
            ]
        _check_echoes(requests, options, common.n if field == "prompt" else 1, limits.reply_tokens)
        return requests

    def with_stable_tokens(self, request: Request, unstable_ends: Iterable[str]) -> Request:
        """Adds the lengths of the prompt's prefixes that the chat's next turn will share.

        The token before each unstable end counts as unstable too, since it may merge with other
        text.
        """
        length = len(request.prompt)
        tokenizer = self.tokenizer
        counts = {1 + len(tokenizer.encode(tokenizer.tail(end, length))) for end in unstable_ends}
        return replace(request, stable_tokens=tuple(max(0, length - n) for n in sorted(counts)))

    def _sampling(self) -> Sampling:
        options = self.options
        sampling = sampling_of(options, self.worker_info.vocabulary)
        if options.use_beam_search or not options.logprobs:  # beams rank raw logprobs
            return sampling
        details = self.caller.reports_details
        return replace(
            sampling,
            logprobs_mode=self.settings.logprobs_mode,
            reports_ranks=details,
            reports_mask=details and self.settings.return_sampling_mask and options.truncates,
        )

    def _numbered(self, common: Request, index: int) -> Request:
        """Returns the request's copy for one of several prompts, with its own id.

        With a seed, each prompt is answered as if it were sent by itself. Without one, equal
        prompts get different answers.
        """
        seed = common.sampling.seed + (index if self.options.seed is None else 0)
        return replace(
            common, id=f"{self.caller.id}-{index}", sampling=replace(common.sampling, seed=seed)
        )

    def _for_prompt(self, common: Request, prompt: list[int], field: str) -> Request:
        """Completes `common` with one prompt, and checks that a worker can run it."""
        raise_if_cancelled()
        capacity = self.worker_info.capacity
        cut = _first_tokens if self.options.truncation_side == "right" else _last_tokens
        prompt, media = cut(prompt, common.media, len(self._truncated(prompt)))
        if (bound := self.settings.bounds.prompt_tokens) and len(prompt) > bound:
            detail = f"{field} has {len(prompt)} tokens, and this server allows at most {bound}."
            raise TooLong(len(prompt), bound, detail, field)
        check_token_ids(field, prompt, self.worker_info.vocabulary)
        max_new_tokens = capacity.max_new_tokens(len(prompt), common.num_sequences)
        min_tokens, max_tokens = lengths_of(self.options, self.settings, max_new_tokens)
        if self.options.shorten_to_context:
            max_tokens = min(max_tokens, max(capacity.context_tokens - len(prompt), 1))
            min_tokens = min(min_tokens, max_tokens)
        self._check_fit(len(prompt), max_tokens, field)
        stops = replace(common.stops, min_tokens=min_tokens, max_tokens=max_tokens)
        salt = common.salt if self.settings.prefix_caching else secrets.token_hex()
        request = replace(common, prompt=prompt, media=media, stops=stops, salt=salt)
        try:
            capacity.check(request)
        except InvalidRequest as error:
            item = f"{field}: " if field.endswith("]") else ""
            param = field if error.param == "prompt" else error.param
            raise InvalidRequest(item + error.message, param) from None
        return request

    def _check_fit(self, prompt_tokens: int, new_tokens: int, field: str) -> None:
        """Raises `TooLong` if the request exceeds the context, or a KV cache that is smaller."""
        capacity = self.worker_info.capacity
        longest = prompt_tokens + capacity.max_new_tokens(prompt_tokens, 1)
        if prompt_tokens + new_tokens <= longest or not prompt_tokens:
            return
        limit = longest if longest >= prompt_tokens else capacity.max_new_tokens(1, 1) + 1
        detail = (
            f"you requested {prompt_tokens + new_tokens} tokens: {field} has {prompt_tokens} "
            f"tokens and max_tokens is {new_tokens}."
        )
        if limit < capacity.context_tokens:
            detail += " The limit is the size of a worker's KV cache."
        raise TooLong(
            prompt_tokens + new_tokens,
            limit,
            detail,
            "max_tokens" if prompt_tokens < limit else field,
        )

    def _truncated(self, prompt: list[int]) -> list[int]:
        """Applies `truncate_prompt_tokens`, where -1 keeps as much as fits beside the answer."""
        keep = self.options.truncate_prompt_tokens
        if keep == -1:
            answer_tokens = 1 if self.options.max_tokens is None else self.options.max_tokens
            available = self.worker_info.capacity.context_tokens - answer_tokens
            keep = min(available, self.settings.bounds.prompt_tokens or available)
        return prompt if keep is None else prompt[-max(keep, 1) :]

    def _prediction(self) -> tuple[int, ...]:
        if self.options.prediction is None:
            return ()
        context_tokens = self.worker_info.capacity.context_tokens
        return tuple(
            self.tokenizer.encode(self.options.prediction[: 8 * context_tokens])[:context_tokens]
        )

    def _salt(self) -> str:
        """Returns the prefix cache's salt, from the tenant's and the request's `cache_salt`.

        Tenants' digests all have one length, so no `cache_salt` can imitate another tenant.
        """
        salt = self.caller.salt + (self.options.cache_salt or "").encode()
        return sha256(salt).hexdigest() if salt else ""


def _first_tokens(
    prompt: list[int], media: tuple[Media, ...], count: int
) -> tuple[list[int], tuple[Media, ...]]:
    """Returns the prompt's first `count` tokens and their images. A cut image is dropped whole."""
    end = min([count, *(each.offset for each in media if each.offset + each.length > count)])
    return prompt[:end], tuple(image for image in media if image.offset < end)


def _last_tokens(
    prompt: list[int], media: tuple[Media, ...], count: int
) -> tuple[list[int], tuple[Media, ...]]:
    """Returns the prompt's last `count` tokens and their images. A cut image is dropped whole."""
    start = len(prompt) - count
    for image in media:
        if image.offset < start:
            start = max(start, image.offset + image.length)
    kept = (replace(image, offset=image.offset - start) for image in media if image.offset >= start)
    return prompt[start:] if start else prompt, tuple(kept)


def _check_copies(common: Request, prompts: int, limits: Limits) -> None:
    """Refuses options that are too large once copied.

    Each prompt is sent with its own copy of the options, and each choice has its own logit biases.
    """
    stops, bans = common.stops, common.bans
    sizes = {
        "stop": sum(map(len, stops.strings)),
        "stop_token_sequences": sum(map(len, stops.token_sequences)),
        "allowed_token_ids": len(bans.allowed_ids) if bans else 0,
        "bad_words": sum(map(len, bans.runs)) if bans else 0,
        "prediction": len(common.prediction),
    }
    for field, count in sizes.items():
        if count and prompts > 1:
            unit = f"values, counting each once for each of {prompts} prompts"
            check_count(field, prompts * count, limits.json_values, unit)
    if biases := len(common.sampling.logit_bias):
        choices = prompts * common.n
        unit = f"values, counting each once for each of {choices} choices"
        check_count("logit_bias", choices * biases, limits.json_values, unit)


def _check_echoes(requests: Sequence[Request], options: Options, copies: int, limit: int) -> None:
    """Refuses a call whose reply would report too many prompt tokens.

    A reply can repeat a prompt in each of `copies` choices, though it is computed once.
    """
    if options.prompt_logprobs is not None:
        field = "prompt_logprobs"
    elif options.echo or options.return_token_ids:
        field = "echo" if options.echo else "return_token_ids"
    else:
        return
    tokens = sum(len(request.prompt) for request in requests)
    count = copies * tokens * (1 + (requests[0].prompt_alternatives or 0))
    check_count(field, count, limit, "tokens and alternatives to report")

"""From one call's prompts and resolved options to workers' requests."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass, replace
from hashlib import sha256

from ....configs.api import RequestSettings
from ....workers.common.executors import raise_if_cancelled
from ....workers.common.protocol.errors import InvalidRequest, TooLong
from ....workers.common.protocol.requests import Adapter, Media, Request, ThinkingBudget
from ....workers.common.protocol.worker_info import WorkerInfo
from ..templates.tokenizer import Tokenizer
from .limits import check_copies, check_echoes
from .options import Caller, Options
from .sampling import bans_of, beams_of, lengths_of, sampling_of, stops_of
from .validation import check_count, check_token_ids


@dataclass(frozen=True, slots=True)
class RequestBuilder:
    """Its methods tokenize, so they belong off the event loop."""

    options: Options  # with the deployment's defaults
    caller: Caller
    worker_info: WorkerInfo
    settings: RequestSettings
    tokenizer: Tokenizer
    end_token_ids: frozenset[int]
    adapter: Adapter | None

    def tokenize(self, text: str, field: str, templated: bool) -> list[int]:
        """A text that is far too long is never tokenized whole, nor are those after it."""
        raise_if_cancelled()
        context = self.worker_info.capacity.context_tokens
        tail = self.tokenizer.tail(text, context)
        special = self.options.add_special_tokens
        tenant = self.caller.tenant.id
        tokens = self.tokenizer.encode_prompt(tail, templated, self._salt(), special, tenant)
        if len(tokens) > context and self.options.truncate_prompt_tokens is None:
            count = f"over {len(tokens)}" if len(tail) < len(text) else len(tokens)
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
        """One for each prompt, all checked before any is sent."""
        options, limits, vocabulary = self.options, self.caller.limits, self.worker_info.vocabulary
        check_count("n", len(prompts) * (options.n or 1), limits.choices, "choices in all")
        if options.max_tokens == 0 and not options.echo and options.prompt_logprobs is None:
            raise InvalidRequest("max_tokens is 0; without echo, the least is 1.", "max_tokens")
        logprobs = (options.top_logprobs or 0) if options.logprobs else None
        of_prompt = {logprobs if options.echo else None, options.prompt_logprobs}
        if options.skip_special_tokens is False:
            shown_ids |= self.tokenizer.special_ids
        common = Request(
            self.caller.id,
            prompt=(),
            stops=stops_of(options, self.settings, self.end_token_ids, limits, vocabulary),
            sampling=sampling_of(options, vocabulary),
            beams=beams_of(options, self.settings, constrained=grammar is not None),
            logprobs=logprobs,
            prompt_logprobs=of_prompt != {None},
            prompt_alternatives=max(count or 0 for count in of_prompt),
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
        )
        if thinking and common.beams:
            raise InvalidRequest(
                "Beam search cannot keep to a thinking_token_budget; turn one of them off.",
                "use_beam_search",
            )
        check_copies(common, len(prompts), limits)
        if len(prompts) == 1:
            requests = [self._for_prompt(common, prompts[0], field)]
        else:
            requests = [
                self._for_prompt(self._numbered(common, at), prompt, f"{field}[{at}]")
                for at, prompt in enumerate(prompts)
            ]
        check_echoes(requests, options, common.n if field == "prompt" else 1, limits.reply_tokens)
        return requests

    def with_stable_tokens(self, request: Request, unstable_ends: Iterable[str]) -> Request:
        """The token before each end counts as unstable too, since it may merge with other text."""
        length, tokenizer = len(request.prompt), self.tokenizer
        counts = {1 + len(tokenizer.encode(tokenizer.tail(end, length))) for end in unstable_ends}
        return replace(request, stable_tokens=tuple(max(0, length - n) for n in sorted(counts)))

    def _numbered(self, common: Request, at: int) -> Request:
        """With a seed, each prompt is answered as if alone. Without one, equal prompts differ."""
        seed = common.sampling.seed + (at if self.options.seed is None else 0)
        return replace(
            common, id=f"{self.caller.id}-{at}", sampling=replace(common.sampling, seed=seed)
        )

    def _for_prompt(self, common: Request, prompt: list[int], field: str) -> Request:
        raise_if_cancelled()
        capacity = self.worker_info.capacity
        prompt, media = _last_tokens(prompt, common.media, len(self._truncated(prompt)))
        if (bound := self.settings.bounds.prompt_tokens) and len(prompt) > bound:
            however = f"{field} has {len(prompt)} tokens, and this server allows at most {bound}."
            raise TooLong(len(prompt), bound, however, field)
        check_token_ids(field, prompt, self.worker_info.vocabulary)
        room = capacity.most_new_tokens(len(prompt), common.num_sequences)
        least, most = lengths_of(self.options, self.settings, room)
        self._check_fit(len(prompt), most, field)
        stops = replace(common.stops, min_tokens=least, max_tokens=most)
        salt = common.salt if self.settings.prefix_caching else secrets.token_hex()
        request = replace(common, prompt=prompt, media=media, stops=stops, salt=salt)
        try:
            capacity.check(request)
        except InvalidRequest as error:
            item = f"{field}: " if field.endswith("]") else ""
            param = field if error.param == "prompt" else error.param
            raise InvalidRequest(item + error.message, param) from None
        return request

    def _check_fit(self, prompt: int, new: int, field: str) -> None:
        """A cache that is smaller than the context takes its place."""
        capacity = self.worker_info.capacity
        longest = prompt + capacity.most_new_tokens(prompt, 1)
        if prompt + new <= longest or not prompt:
            return
        limit = longest if longest >= prompt else capacity.most_new_tokens(1, 1) + 1
        however = (
            f"you requested {prompt + new} tokens: {field} has {prompt} tokens and max_tokens is "
            f"{new}."
        )
        if limit < capacity.context_tokens:
            however += " The limit is the size of a worker's KV cache."
        raise TooLong(prompt + new, limit, however, "max_tokens" if prompt < limit else field)

    def _truncated(self, prompt: list[int]) -> list[int]:
        keep = self.options.truncate_prompt_tokens
        if keep == -1:
            answer = 1 if self.options.max_tokens is None else self.options.max_tokens
            room = self.worker_info.capacity.context_tokens - answer
            keep = min(room, self.settings.bounds.prompt_tokens or room)
        return prompt if keep is None else prompt[-max(keep, 1) :]

    def _prediction(self) -> tuple[int, ...]:
        if self.options.prediction is None:
            return ()
        most = self.worker_info.capacity.context_tokens
        return tuple(self.tokenizer.encode(self.options.prediction[: 8 * most])[:most])

    def _salt(self) -> str:
        """Tenants' digests are of one length, so no `cache_salt` can imitate another tenant."""
        salt = self.caller.salt + (self.options.cache_salt or "").encode()
        return sha256(salt).hexdigest() if salt else ""


def _last_tokens(
    prompt: list[int], media: tuple[Media, ...], count: int
) -> tuple[list[int], tuple[Media, ...]]:
    """The prompt's last `count` tokens, less what they hold of an image that would be cut."""
    start = len(prompt) - count
    start = max([start, *(each.offset + each.length for each in media if each.offset < start)])
    kept = (replace(each, offset=each.offset - start) for each in media if each.offset >= start)
    return prompt[start:] if start else prompt, tuple(kept)

"""Converts the front end's choices to vLLM's result objects."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...router.frontend.events import Choice
from ...router.frontend.logprobs import ranked
from ...router.frontend.templates.tokenizer import Tokenizer
from ...workers.common.protocol.outputs import TokenLogprobs
from .outputs import BeamSearchSequence, CompletionOutput, Logprob, RequestOutput, SamplingMask
from .params import LoRARequest, SamplingParams


@dataclass(frozen=True)
class ResultWriter:
    """Builds the results of one prompt, with the details that its parameters asked for."""

    tokenizer: Tokenizer
    end_token_ids: frozenset[int]
    params: SamplingParams
    lora_request: LoRARequest | None

    def request(self, request_id: str, choices: list[Choice]) -> RequestOutput:
        prompt = choices[0].prompt
        scored = None
        ids = list(prompt.token_ids)
        if (count := self.params.prompt_logprobs) is not None:
            scored = [None, *self._logprobs(ids[1:], prompt.logprobs, count)]
        outputs = [self._completion(choice) for choice in choices]
        return RequestOutput(
            request_id, None, ids, scored, outputs, prompt.cached_tokens, self.lora_request
        )

    def beam(self, choice: Choice) -> BeamSearchSequence:
        tokens = [*choice.prompt.token_ids, *choice.token_ids]
        return BeamSearchSequence(
            tokens=tokens,
            text=self.tokenizer.decode(tokens),
            logprobs=self._logprobs(choice.token_ids, choice.logprobs, 0),
            cum_logprob=_total(choice),
            finish_reason=choice.finish_reason,
        )

    def _completion(self, choice: Choice) -> CompletionOutput:
        ids = choice.token_ids
        logprobs = None
        if self.params.logprob_token_ids:
            logprobs = list(map(self._listed_logprobs, ids, choice.logprobs or ()))
        elif (count := self.params.logprobs) is not None:
            logprobs = self._logprobs(ids, choice.logprobs, count)
        masks = [list(entry.sampling_mask) for entry in choice.logprobs or ()]
        return CompletionOutput(
            index=choice.index,
            text=choice.text if self.params.detokenize else "",
            token_ids=ids,
            cumulative_logprob=None if logprobs is None else _total(choice),
            logprobs=logprobs,
            finish_reason=choice.finish_reason,
            stop_reason=choice.stop_reason(
                self.params.stop_token_ids, self.end_token_ids, self.params.ignore_eos
            ),
            lora_request=self.lora_request,
            weight_versions=choice.weight_versions or [],
            sampling_mask=SamplingMask(masks) if any(masks) else None,
        )

    def _listed_logprobs(self, token: int, entry: TokenLogprobs) -> dict[int, Logprob]:
        """Return a position's `logprob_token_ids`. Only its own token has a rank."""
        text_of = self.tokenizer.token_text
        row = {token: Logprob(entry.logprob, entry.rank, text_of(token))}
        for other, logprob in entry.top:
            row.setdefault(other, Logprob(logprob, None, text_of(other)))
        return row

    def _logprobs(
        self, ids: Sequence[int], entries: list[TokenLogprobs] | None, count: int
    ) -> list[dict[int, Logprob]]:
        rows = ranked(self.tokenizer, ids, entries or (), count)
        return [{token: Logprob(*entry) for token, entry in row.items()} for row in rows]


def _total(choice: Choice) -> float:
    return sum(entry.logprob for entry in choice.logprobs or ())

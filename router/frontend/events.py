"""The results of a generation, which each API renders in its own format."""

from collections.abc import Container, Sequence
from typing import Literal

from msgspec import Struct  # built faster than a dataclass, and these are built for each token

from ...workers.common.protocol.outputs import FinishReason, TokenLogprobs, WeightSpan


class Text(Struct):
    """A piece of the answer's content."""

    text: str


class Reasoning(Struct):
    """A piece of the model's reasoning."""

    text: str


class CallStart(Struct):
    """The start of a tool call, whose `CallArguments` follow."""

    index: int  # among the choice's calls
    id: str
    name: str


class CallArguments(Struct):
    """A piece of a tool call's arguments."""

    index: int
    text: str  # the next piece of a JSON object


class Finish(Struct):
    """The last event of a choice."""

    reason: FinishReason | Literal["tool_calls"]


Event = Text | Reasoning | CallStart | CallArguments | Finish


class Usage(Struct):
    """The token counts so far, summed over all prompts and choices."""

    prompt_tokens: int
    completion_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0  # the completion tokens inside reasoning blocks
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0


class Prompt(Struct):
    """A prompt as the model saw it.

    `cached_tokens` and `logprobs` are filled in before the prompt's first `Choice`.
    """

    token_ids: Sequence[int]
    text: str = ""  # set only with `echo`
    cached_tokens: int = 0
    logprobs: list[TokenLogprobs] | None = None  # if asked for, from the second token on


class Choice(Struct):
    """One answer, or in a stream its next piece, both as raw text and as parsed events."""

    index: int  # the prompt's index times `n`, plus the answer's
    prompt: Prompt
    events: list[Event]  # in the order of the text, none of them empty
    text: str  # markup included
    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None
    finish_reason: FinishReason | None
    score: float | None  # set only for a finished beam
    stop_string: str | None = None  # the request's stop string that ended the answer, if one did
    weight_versions: list[WeightSpan] | None = None  # set only with the finish reason

    def stop_reason(
        self,
        stop_token_ids: Container[int] | None,
        eos_ids: Container[int],
        ignore_eos: bool | None,
    ) -> int | str | None:
        """Returns vLLM's `stop_reason`: the request's own stop that ended the answer, if any."""
        if self.finish_reason == "stop" and self.token_ids:
            last = self.token_ids[-1]
            if last in (stop_token_ids or ()) and (ignore_eos or last not in eos_ids):
                return last
        return self.stop_string

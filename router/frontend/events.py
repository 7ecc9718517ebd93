"""What a generation gives back. Each protocol words these in its own way."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct  # built faster than a dataclass, and these are built for each token

from ...workers.common.protocol.outputs import FinishReason, TokenLogprobs


class Text(Struct):
    text: str


class Reasoning(Struct):
    text: str


class CallStart(Struct):
    index: int  # among the choice's calls
    id: str
    name: str


class CallArguments(Struct):
    index: int
    text: str  # the next piece of a JSON object


class Finish(Struct):
    reason: FinishReason | Literal["tool_calls"]


Event = Text | Reasoning | CallStart | CallArguments | Finish


class Usage(Struct):
    """Of all prompts and choices, so far."""

    prompt_tokens: int
    completion_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0  # those of the completion's that lie between reasoning's markers
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0


class Prompt(Struct):
    """As the model saw it. The last two fields are filled in before its first `Choice`."""

    token_ids: Sequence[int]
    text: str = ""  # with `echo`
    cached_tokens: int = 0
    logprobs: list[TokenLogprobs] | None = None  # if asked for, from the second token on


class Choice(Struct):
    """One answer, or in a stream its next piece: as the model wrote it, and read as events."""

    index: int  # the prompt's index times `n`, plus the answer's
    prompt: Prompt
    events: list[Event]  # in the order of the text, none of them empty
    text: str  # markup included
    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None
    finish_reason: FinishReason | None
    score: float | None  # of a finished beam

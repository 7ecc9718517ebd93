"""The schemas of chat and completion responses, for OpenAPI. The routes build plain dicts."""

from typing import Literal

from pydantic import BaseModel, Field


class PromptTokensDetails(BaseModel):
    cached_tokens: int


class CompletionTokensDetails(BaseModel):
    reasoning_tokens: int | None = None
    accepted_prediction_tokens: int | None = None
    rejected_prediction_tokens: int | None = None


class GenerationUsage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails | None = None


class _Generation(BaseModel):
    id: str
    created: int
    model: str
    usage: GenerationUsage


class _Choice(BaseModel):
    index: int
    token_ids: list[int] | None = None
    weight_versions: list[dict[str, str | int]] | None = Field(
        None, description="Which weights made which of the tokens."
    )
    stop_reason: int | str | None = Field(
        None, description="The request's stop string or stop token that ended the answer."
    )
    score: float | None = Field(None, description="The beam's score, in beam search.")


class TextLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class RankedLogprob(BaseModel):
    logprob: float
    rank: int | None = Field(description="The token's place among all tokens, from 1.")
    decoded_token: str


PromptLogprobs = list[dict[str, RankedLogprob] | None]


class TextChoice(_Choice):
    text: str
    logprobs: TextLogprobs | None
    finish_reason: Literal["stop", "length", "abort"]
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: PromptLogprobs | None = None


class Completion(_Generation):
    object: Literal["text_completion"]
    choices: list[TextChoice]


class Alternative(BaseModel):
    token: str
    bytes: list[int]
    logprob: float


class ChosenToken(Alternative):
    top_logprobs: list[Alternative]


class ChatLogprobs(BaseModel):
    content: list[ChosenToken]


class CalledFunction(BaseModel):
    name: str
    arguments: str


class ToolCall(BaseModel):
    id: str
    type: Literal["function"]
    function: CalledFunction


class CalledCustomTool(BaseModel):
    name: str
    input: str


class CustomToolCall(BaseModel):
    id: str
    type: Literal["custom"]
    custom: CalledCustomTool


class AssistantMessage(BaseModel):
    role: Literal["assistant"]
    content: str | None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall | CustomToolCall] | None = None


class ChatChoice(_Choice):
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: Literal["stop", "length", "tool_calls", "abort"]


class ChatCompletion(_Generation):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    prompt_text: str | None = None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: PromptLogprobs | None = None

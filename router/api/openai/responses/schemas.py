"""The schema of a response, for OpenAPI. The routes build plain dicts."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field


class InputTokensDetails(BaseModel):
    cached_tokens: int
    cache_write_tokens: Literal[0]


class OutputTokensDetails(BaseModel):
    reasoning_tokens: int


class ResponseUsage(BaseModel):
    input_tokens: int = Field(description="The prompt's tokens, cached ones included.")
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class ResponseObject(BaseModel):
    """A finished response. It also repeats the request's settings."""

    model_config = ConfigDict(extra="allow")

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["completed", "incomplete"]
    output: list[dict[str, Any]] = Field(
        description="The answer's items, which a later `input` can repeat."
    )
    usage: ResponseUsage


class DeletedResponse(BaseModel):
    id: str
    object: Literal["response.deleted"]
    deleted: Literal[True]

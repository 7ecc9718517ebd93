"""Errors in Anthropic's format."""

from typing import Any, Literal

from pydantic import BaseModel

from ....workers.common.protocol.errors import RequestError, TooLong
from ...frontend.options.validation import UnknownField
from ..openapi import failures

_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class MessagesError(BaseModel):
    type: str
    message: str


class MessagesErrorResponse(BaseModel):
    type: Literal["error"]
    error: MessagesError


ERRORS = failures(MessagesErrorResponse)


def error_body(error: RequestError) -> dict[str, Any]:
    """Return the JSON body for `error`."""
    general = "invalid_request_error" if error.status < 500 else "api_error"
    message = error.message
    if isinstance(error, TooLong):  # Claude Code compacts when it reads these words
        message = f"prompt is too long: {error.tokens} tokens > {error.limit} maximum"
    elif isinstance(error, UnknownField):  # Anthropic's words, at which Claude Code may retry
        message = f"{error.param}: Extra inputs are not permitted. {message}"
    return {
        "type": "error",
        "error": {"type": _KINDS.get(error.status, general), "message": message},
    }

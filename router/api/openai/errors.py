"""Errors in OpenAI's format."""

from typing import Any

from pydantic import BaseModel

from ....workers.common.protocol.errors import RequestError, TooLong
from ..openapi import failures

_KINDS = {  # The error's `type` and `code`, by status.
    401: ("authentication_error", "invalid_api_key"),
    403: ("permission_error", None),
    429: ("rate_limit_error", "rate_limit_exceeded"),
    408: ("timeout_error", "timeout"),
}
PREVIOUS_NOT_FOUND = "Previous response with id"  # how that error's message starts


class Error(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorResponse(BaseModel):
    error: Error


ERRORS = failures(ErrorResponse)


def error_body(error: RequestError) -> dict[str, Any]:
    """Return the JSON body for `error`."""
    general = "invalid_request_error" if error.status < 500 else "server_error"
    kind, code = _KINDS.get(error.status, (general, None))
    if error.status == 404 and error.param == "model":
        code = "model_not_found"
    if error.message.startswith(PREVIOUS_NOT_FOUND):
        code = "previous_response_not_found"
    # An error from a worker keeps its message but loses its class.
    if error.message.startswith(TooLong.WORDS):
        code = "context_length_exceeded"
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": code}}

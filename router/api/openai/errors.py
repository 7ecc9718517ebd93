"""A failure in OpenAI's shape."""

from typing import Any

from pydantic import BaseModel

from ....workers.common.protocol.errors import RequestError, TooLong
from ..openapi import failures

_KINDS = {  # type and code
    401: ("authentication_error", "invalid_api_key"),
    403: ("permission_error", None),
    429: ("rate_limit_error", "rate_limit_exceeded"),
    408: ("timeout_error", "timeout"),
}


class Error(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorResponse(BaseModel):
    error: Error


ERRORS = failures(ErrorResponse)


def error_body(error: RequestError) -> dict[str, Any]:
    general = "invalid_request_error" if error.status < 500 else "server_error"
    kind, code = _KINDS.get(error.status, (general, None))
    if error.status == 404 and error.param == "model":
        code = "model_not_found"
    if error.message.startswith(TooLong.WORDS):  # a link keeps an error's words, not its class
        code = "context_length_exceeded"
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": code}}

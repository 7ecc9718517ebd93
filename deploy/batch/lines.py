"""The lines of a job: a request read from the input, and a row for the output."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

from ...router.frontend import fingerprint
from ...router.frontend.options.validation import shown

ENCODING_ROUTES = (
    "/v1/embeddings",
    "/v1/rerank",
    "/rerank",
    "/v2/rerank",
    "/v1/score",
    "/score",
    "/classify",
    "/pooling",
)
ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", *ENCODING_ROUTES)

_KEPT_HEADERS = (fingerprint.HEADER, "x-unenforced-keywords")
_PROMPT_FIELDS = ("cache_salt", "tools", "instructions", "messages", "prompt", "input")
_PIECE_BYTES = 64  # about a block of tokens


class BadLine(ValueError):
    """An input line is not a valid request. The message continues "Line N ..."."""

    def __init__(self, message: str, custom_id: str | None = None) -> None:
        super().__init__(message)
        self.custom_id = custom_id


@dataclass(frozen=True, slots=True)
class BatchRequest:
    """One valid line of the input."""

    custom_id: str
    url: str
    body: dict[str, Any]

    @classmethod
    def read(cls, line: bytes) -> "BatchRequest":
        """Parse a line, or raise `BadLine`."""
        try:
            fields = json.loads(line.decode())
        except UnicodeDecodeError:
            raise BadLine("is not UTF-8") from None
        except (ValueError, RecursionError) as error:
            raise BadLine(f"is not JSON: {error}") from None
        if not isinstance(fields, dict) or not isinstance(name := fields.get("custom_id"), str):
            raise BadLine("needs an object with a custom_id, which is a string")
        if (method := fields.get("method", "POST")) != "POST":
            raise BadLine(f"has the method {shown(method)}; use POST", name)
        if (url := fields.get("url")) not in ROUTES:
            raise BadLine(f"has the url {shown(url)}; use one of {', '.join(ROUTES)}", name)
        if not isinstance(body := fields.get("body"), dict):
            raise BadLine("needs a body, which is an object", name)
        if body.get("stream"):
            raise BadLine("has stream set, but a job's answers are whole", name)
        return cls(name, url, body)

    @property
    def model(self) -> str:
        name = self.body.get("model")
        return name if isinstance(name, str) and name.isprintable() else ""

    def prefix_key(self) -> bytes:
        """Return a sort key under which prompts with a common prefix are neighbours.

        The key has a short hash for each piece of the prompt, so it is far smaller than the prompt.
        """
        text = json.dumps([*map(self.body.get, _PROMPT_FIELDS)], sort_keys=True).encode()
        pieces = (text[start : start + _PIECE_BYTES] for start in range(0, len(text), _PIECE_BYTES))
        return b"".join(blake2b(piece, digest_size=3).digest() for piece in pieces)


def answer_row(
    id: str, custom_id: str, status: int, headers: Mapping[str, str], body: Any
) -> dict[str, Any]:
    """Return the output row for a response, which may be an error response."""
    response = {"status_code": status, "request_id": headers.get("x-request-id", ""), "body": body}
    if kept := {name: headers[name] for name in _KEPT_HEADERS if name in headers}:
        response["headers"] = kept
    row = {"id": id, "custom_id": custom_id, "response": response, "error": None}
    if status != 200:
        error = body["error"]
        row["error"] = {"code": error.get("code") or error.get("type"), "message": error["message"]}
    return row


def error_row(id: str, custom_id: str | None, code: str, message: str) -> dict[str, Any]:
    """Return the output row for a line that got no usable response."""
    error = {"code": code, "message": message}
    return {"id": id, "custom_id": custom_id, "response": None, "error": error}

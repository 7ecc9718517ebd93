"""Builds the OpenAPI document.

Routes parse and write their JSON without FastAPI, so they declare their schemas here.
"""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel


def documented(
    body: type[BaseModel],
    response: type[BaseModel],
    streams: bool = False,
    body_required: bool = True,
) -> dict[str, Any]:
    """Return the arguments for a route's decorator that declare its body and its response."""
    schema = body.model_json_schema(ref_template="#/components/schemas/{model}")
    events: dict[str, Any] = {"content": {"text/event-stream": {}}} if streams else {}
    return {
        "responses": {200: {"model": response, **events}},
        "openapi_extra": {
            "requestBody": {
                "required": body_required,
                "content": {"application/json": {"schema": schema}},
            }
        },
    }


def failures(body: type[BaseModel]) -> dict[int | str, dict[str, Any]]:
    """Return the OpenAPI entries for error responses that have this body."""
    return {
        "4XX": {"model": body, "description": "The request was refused."},
        "5XX": {"model": body, "description": "No worker finished the request."},
    }


class DocumentedApp(FastAPI):
    """A FastAPI application whose OpenAPI document resolves the schemas from `documented`."""

    def openapi(self) -> dict[str, Any]:
        """Return the document, with each request body's `$defs` moved to the shared schemas."""
        document = super().openapi()
        for path in document["paths"].values():
            for operation in path.values():
                for form in operation.get("requestBody", {}).get("content", {}).values():
                    definitions = form["schema"].get("$defs", {})
                    document["components"]["schemas"].update(definitions)
                    form["schema"] = {k: v for k, v in form["schema"].items() if k != "$defs"}
        return document

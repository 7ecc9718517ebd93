"""The OpenAPI document. Routes read and write their JSON themselves, and declare it here."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel


def documented(
    body: type[BaseModel],
    response: type[BaseModel],
    streams: bool = False,
    body_required: bool = True,
) -> dict[str, Any]:
    """Arguments for a route's decorator."""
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
    return {
        "4XX": {"model": body, "description": "The request was refused."},
        "5XX": {"model": body, "description": "No worker finished the request."},
    }


class Documented(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Move the definitions of each request body to where its references point."""
        document = super().openapi()
        for path in document["paths"].values():
            for operation in path.values():
                for form in operation.get("requestBody", {}).get("content", {}).values():
                    definitions = form["schema"].get("$defs", {})
                    document["components"]["schemas"].update(definitions)
                    form["schema"] = {k: v for k, v in form["schema"].items() if k != "$defs"}
        return document

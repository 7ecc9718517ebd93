"""Asking through Responses and Messages, with every reply held against its SDK's types."""

import json

import anthropic
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from prefixserve.router.api.anthropic.messages import OutputMessage
from prefixserve.router.api.openai.responses.schemas import ResponseObject
from support.checkpoints import tiny_tokenizer

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
USUAL = {
    RESPONSES: {"input": "Hello"},
    MESSAGES: {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 100},
}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}

_EVENTS = {
    RESPONSES: TypeAdapter(ResponseStreamEvent),
    MESSAGES: TypeAdapter(RawMessageStreamEvent),
}
_WHOLE = {RESPONSES: (Response, ResponseObject), MESSAGES: (Message, OutputMessage)}
_TOKENIZER = tiny_tokenizer()


def anthropic_client(server, **options):
    http = anthropic.DefaultHttpxClient(trust_env=False, verify=False)
    options = {"api_key": "none"} | options
    return anthropic.Anthropic(base_url=server.url, max_retries=0, http_client=http, **options)


def post(server, route, headers=None, **body):
    return server.http.post(route, json=USUAL[route] | body, headers=headers)


def whole(server, route, **body):
    response = post(server, route, **body)
    assert response.status_code == 200, response.text
    for shape in _WHOLE[route]:
        shape.model_validate(response.json(), strict=True)
    return response.json()


def parsed(text):
    *chunks, nothing = text.split("\n\n")
    events = [json.loads(chunk.partition("\ndata: ")[2]) for chunk in chunks]
    assert nothing == ""
    assert [chunk.split("\n")[0] for chunk in chunks] == [f"event: {e['type']}" for e in events]
    return events


def checked(route, text):
    events = parsed(text)
    for event in events:
        if event["type"] == "error":
            ErrorResponse.model_validate(event, strict=True)
        elif event != {"type": "ping"}:
            _EVENTS[route].validate_python(event, strict=True)
    if route == RESPONSES:
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def streamed(server, route, **body):
    response = post(server, route, stream=True, **body)
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    return checked(route, response.text)


def call(name, **arguments):
    """As a model writes it in the Hermes format."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def pieces(text, size=3):
    return [text[at : at + size] for at in range(0, len(text), size)]


def prompt_of(script):
    return _TOKENIZER.decode(script.last.prompt)

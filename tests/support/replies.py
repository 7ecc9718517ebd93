"""Asking an `ApiServer`, with every reply held against the `openai` SDK's types and our own."""

import copy
import json

from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from prefixserve.router.api.openai import errors, schemas

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]


def post(server, route, **body):
    usual = {CHAT: {"messages": HELLO}, COMPLETIONS: {"prompt": "Hello"}}.get(route, {})
    return server.http.post(route, json=usual | body)


def whole(server, route, **body):
    response = post(server, route, **body)
    assert response.status_code == 200, response.text
    reply = response.json()
    if route == CHAT:
        ChatCompletion.model_validate(reply, strict=True)
        schemas.ChatCompletion.model_validate(reply, strict=True, extra="forbid")
    else:
        Completion.model_validate(_without_legacy_nulls(reply), strict=True)
        schemas.Completion.model_validate(reply, strict=True, extra="forbid")
    return reply


def events(response):
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    *lines, done, nothing = response.text.split("\n\n")
    assert (done, nothing) == ("data: [DONE]", "")
    return [json.loads(line.removeprefix("data: ")) for line in lines]


def chunks(server, route, **body):
    found = events(post(server, route, stream=True, **body))
    for chunk in found:
        if route == CHAT:
            ChatCompletionChunk.model_validate(chunk, strict=True)
        else:
            Completion.model_validate(_without_legacy_nulls(chunk), strict=True)
    return found


def joined(found):
    """A stream's choices, added up as a client would, in the shape of a whole reply's."""
    choices = {}
    for piece in (piece for chunk in found for piece in chunk["choices"]):
        choice = choices.setdefault(piece["index"], {})
        assert choice.get("finish_reason") is None, "nothing follows a finish reason"
        _add(choice, copy.deepcopy(piece))
    for choice in choices.values():
        if "delta" in choice:
            choice["message"] = choice.pop("delta")
    return [choices[index] for index in sorted(choices)]


def refusal(response, status=400):
    assert response.status_code == status, response.text
    return errors.ErrorResponse.model_validate(response.json(), strict=True).error


def _add(total, piece):
    for key, value in piece.items():
        if key == "tool_calls":
            calls = total.setdefault(key, [])
            for call in value:
                index = call.pop("index")
                calls += [{}] * (index + 1 - len(calls))
                _add(calls[index], call)
        elif total.get(key) is None or key == "index":
            total[key] = {} if isinstance(value, dict) else value
            if isinstance(value, dict):
                _add(total[key], value)
        elif isinstance(value, dict):
            _add(total[key], value)
        else:
            total[key] += value


def _without_legacy_nulls(reply):
    """The SDK's types lack two nulls that OpenAI's own legacy completions send."""
    reply = copy.deepcopy(reply)
    for choice in reply["choices"]:
        choice["finish_reason"] = choice["finish_reason"] or "stop"
        logprobs = choice["logprobs"]
        if logprobs and logprobs["token_logprobs"][:1] == [None]:
            logprobs["token_logprobs"][0], logprobs["top_logprobs"][0] = 0.0, {}
    return reply

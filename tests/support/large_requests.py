"""Requests with many of each countable thing, and a router with fake workers that takes them."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from prefixserve.configs.api import ApiSettings
from prefixserve.router.api.app import create_app
from prefixserve.router.api.tenants.registry import Tenants
from prefixserve.router.frontend.encoders import Embedder, Reranker
from prefixserve.workers.common.protocol.encoding import EmbedRequest, Encoded
from prefixserve.workers.common.protocol.outputs import Delta, Output, Prefill, TokenLogprobs
from support.api_server import FixedOperations, generating_model
from support.scripted import Scripted

TOKENS_AT_ONCE = 16
ENTRY = TokenLogprobs(-1.0, tuple((token, -1.0) for token in range(40, 60)))
TOOL_CALL = '<tool_call>\n{"name": "f0", "arguments": {}}\n</tool_call>\n'
# Like many real ones, it takes only a first system turn, and then turns that alternate.
STRICT_TEMPLATE = (
    "{% for m in messages %}{% if m.role == (loop.previtem or {}).role or "
    "(m.role == 'system' and not loop.first) %}{{ raise_exception('no') }}{% endif %}"
    "{{ m.role }}: {{ m.content }}\n{% endfor %}"
)


class Verbose(Scripted):
    """Has a long context, and generates `max_tokens` tokens, or as many calls if it has a seed."""

    async def worker_info(self):
        self.vocabulary = 2**17
        worker_info = await super().worker_info()
        return replace(
            worker_info, capacity=replace(worker_info.capacity, context_tokens=2**21, blocks=2**26)
        )

    async def generate(self, request, timeout_s):
        return _Stream(request)


class _Stream:
    worker_id = "verbose"

    def __init__(self, request):
        self._request = request

    async def __aiter__(self):
        request = self._request
        scores = [ENTRY] * (len(request.prompt) - 1) if request.prompt_logprobs else None
        prefill, text = Prefill(0, 0, scores), TOOL_CALL if request.sampling.seed == 1 else "word"
        for left in range(request.stops.max_tokens, 0, -TOKENS_AT_ONCE):
            await asyncio.sleep(0)
            count, finish = min(left, TOKENS_AT_ONCE), "stop" if left <= TOKENS_AT_ONCE else None
            scores = [] if request.logprobs is None else [ENTRY]
            deltas = [
                Delta(index, [9] * count, text * count, scores * count or None, finish)
                for index in range(request.n)
            ]
            yield Output(request.id, deltas, prefill, finished=bool(finish))
            prefill = None

    def close(self):
        pass


async def _encode(request):
    embeds = isinstance(request, EmbedRequest)
    shape = (len(request.inputs), 4096) if embeds else (len(request.documents), 1)
    return Encoded(np.broadcast_to(np.float32(0.1), shape), tokens=1)


def application(folder):
    models = [
        generating_model(folder, Verbose()),
        generating_model(folder, Verbose(), "strict", chat_template=STRICT_TEMPLATE),
        Embedder("embedder", _encode),
        Reranker("reranker", _encode),
    ]
    settings = ApiSettings()
    return create_app(settings, models, FixedOperations(), None, Tenants(settings.access), None)


async def post(app, route, data, headers=()):
    """The status and the body's pieces. With no socket, all the time spent is the router's."""
    arriving, sent = asyncio.Queue(), []
    arriving.put_nowait({"type": "http.request", "body": data})
    scope = {
        "type": "http",
        "method": "POST",
        "scheme": "http",
        "path": route,
        "query_string": b"",
        "headers": [(b"host", b"localhost"), (b"content-length", b"%d" % len(data)), *headers],
        "client": ("127.0.0.1", 1),
        "server": ("127.0.0.1", 80),
    }

    async def send(message):
        sent.append(message)

    await app(scope, arriving.get, send)
    return sent[0]["status"], [message["body"] for message in sent[1:]]


@dataclass(frozen=True)
class Case:
    route: str
    count: int
    body: Callable[[int], dict]
    headers: Callable[[int], list] = lambda count: []


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def text(words="a", kind="text"):
    return {"type": kind, "text": words}


def functions(count, **fields):
    return [{"name": f"f{at}", **fields} for at in range(count)]


def chat_tools(count, **fields):
    return [{"type": "function", "function": each} for each in functions(count, **fields)]


def schema(count):
    return {"type": "object", "properties": {f"p{at}": {"type": "null"} for at in range(count)}}


def exchange(count):
    calls = [{"id": str(at), "function": {"name": "f", "arguments": "{}"}} for at in range(count)]
    results = [{"role": "tool", "tool_call_id": str(at), "content": "a"} for at in range(count)]
    return [HI, assistant("", tool_calls=calls), *reversed(results)]


def lark(definition):
    grammar = {"type": "grammar", "syntax": "lark", "definition": definition}
    return {"tools": [{"type": "custom", "name": "f", "format": grammar}]}


def chosen_tools(count):
    tools = functions(count, type="function")
    return {"tools": tools, "tool_choice": {"type": "allowed_tools", "tools": tools}}


HI, LONG = user("Hi"), "word " * 120
THINKING = {"type": "thinking", "thinking": LONG}
TOOL_USE = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
TOOL_RESULT = {"type": "tool_result", "tool_use_id": "a"}
DOCUMENT = {"type": "document", "source": {"type": "text", "data": "a"}}
SEARCH_RESULT = {"type": "search_result", "source": "a", "title": "a", "content": []}
IMAGE = {"type": "image", "source": {"type": "base64", "data": ""}}
CALL_ITEM = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}
OUTPUT_ITEM = {"type": "function_call_output", "call_id": "a", "output": "a"}
SYSTEM = {"role": "system", "content": LONG * 10}
SCORED = {"logprobs": True, "top_logprobs": 20}

# For each thing: how many of it there are, and the fields of a body with `n` of it.
_CHAT = {
    "messages": (4000, lambda n: {"messages": [HI, assistant("a")] * (n // 2 or 1)}),
    "late system turns": (4000, lambda n: {"model": "strict", "messages": [HI, *[SYSTEM] * n]}),
    "turns of one role": (4000, lambda n: {"model": "strict", "messages": [user(LONG * 10)] * n}),
    "text parts": (40_000, lambda n: {"messages": [user([text()] * n)]}),
    "thinking parts": (40_000, lambda n: {"messages": [HI, assistant([THINKING] * n), HI]}),
    "image parts": (
        40_000,
        lambda n: {"messages": [user([{"type": "image_url", "image_url": "a"}] * n)]},
    ),
    "calls and results": (4000, lambda n: {"messages": exchange(n)}),
    "tools": (500, lambda n: {"tools": chat_tools(n)}),
    "enforced tools": (500, lambda n: {"tools": chat_tools(n), "tool_choice": "required"}),
    "properties of a tool": (40_000, lambda n: {"tools": chat_tools(1, parameters=schema(n))}),
    "enforced properties": (4000, lambda n: {"guided_json": schema(n)}),
    "guided choices": (10_000, lambda n: {"guided_choice": list(map(str, range(n)))}),
    "template variables": (
        100_000,
        lambda n: {"chat_template_kwargs": schema(n // 3)["properties"]},
    ),
    "prediction parts": (
        40_000,
        lambda n: {"prediction": {"type": "content", "content": [text()] * n}},
    ),
    "tokens in a reply": (200_000, lambda n: {"max_tokens": n}),
    "calls in a reply": (10_000, lambda n: {"tools": chat_tools(1), "seed": 1, "max_tokens": n}),
    "choices": (120, lambda n: {"n": n, "max_tokens": 2000, "tools": chat_tools(1)}),
    "logprobs": (40_000, lambda n: {"max_tokens": n, **SCORED}),
    "streamed logprobs": (10_000, lambda n: {"max_tokens": n, "stream": True, **SCORED}),
}
_COMPLETION = {
    "prompts": (2000, lambda n: {"prompt": ["a"] * n}),
    "prompt ids": (2_000_000, lambda n: {"prompt": [5] * n}),
    "prompt characters": (1_000_000, lambda n: {"prompt": "a " * (n // 2 or 1)}),
    "stops": (250, lambda n: {"stop": [f"{at}{LONG}" for at in range(n)]}),
    "stop sequences": (250, lambda n: {"stop_token_sequences": [[5] * 1000] * n}),
    "bad words": (250, lambda n: {"bad_words": list(map(str, range(n)))}),
    "allowed ids": (2_000_000, lambda n: {"allowed_token_ids": [5] * n}),
    "logit_bias entries": (120_000, lambda n: {"logit_bias": {str(at): 1 for at in range(n)}}),
    "temperatures": (2_000_000, lambda n: {"temperature": [1] * n}),
    "echoed ids": (30_000, lambda n: {"prompt": [5] * n, "n": 128, "return_token_ids": True}),
    "echoed logprobs": (40_000, lambda n: {"prompt": [5] * n, "echo": True, "logprobs": 20}),
    "prompt logprobs": (40_000, lambda n: {"prompt": [5] * n, "prompt_logprobs": 20}),
}
_MESSAGE = {
    "messages": (4000, lambda n: {"messages": [HI] * n}),
    "system blocks": (40_000, lambda n: {"system": [text()] * n}),
    "text blocks": (40_000, lambda n: {"messages": [user([text()] * n)]}),
    "thinking blocks": (40_000, lambda n: {"messages": [HI, assistant([THINKING] * n), HI]}),
    "tool uses": (20_000, lambda n: {"messages": [HI, assistant([TOOL_USE] * n), HI]}),
    "tool results": (40_000, lambda n: {"messages": [user([TOOL_RESULT] * n)]}),
    "images of a tool": (
        20_000,
        lambda n: {"messages": [user([TOOL_RESULT | {"content": [IMAGE] * n}])]},
    ),
    "documents": (20_000, lambda n: {"messages": [user([DOCUMENT] * n)]}),
    "search results": (20_000, lambda n: {"messages": [user([SEARCH_RESULT] * n)]}),
    "tools": (30_000, lambda n: {"tools": functions(n, input_schema={})}),
    "calls in a reply": (
        10_000,
        lambda n: {"tools": functions(1, input_schema={}), "seed": 1, "max_tokens": n},
    ),
}
_RESPONSE = {
    "messages": (40_000, lambda n: {"input": [HI, *[assistant("a")] * n]}),
    "text parts": (40_000, lambda n: {"input": [user([text(kind="input_text")] * n)]}),
    "reasoning items": (
        15_000,
        lambda n: {"input": [HI, *[{"type": "reasoning", "content": [text(LONG)]}] * n]},
    ),
    "calls": (25_000, lambda n: {"input": [HI, *[CALL_ITEM] * n]}),
    "outputs": (30_000, lambda n: {"input": [OUTPUT_ITEM] * n}),
    "chosen tools": (20_000, chosen_tools),
    "grammar rules": (10_000, lambda n: lark("".join(f'r{at}: "a"\n' for at in range(n)))),
    "unclosed quotes in a grammar": (20_000, lambda n: lark('start: "' + '\\"' * n)),
    "metadata": (40_000, lambda n: {"metadata": schema(n), "stream": True}),
    "calls in a reply": (
        10_000,
        lambda n: {"tools": functions(1, type="function"), "seed": 1, "max_output_tokens": n},
    ),
}
_EMBEDDING = {
    "inputs": (2000, lambda n: {"input": ["a"] * n}),
    "inputs, as base64": (2000, lambda n: {"input": ["a"] * n, "encoding_format": "base64"}),
    "ids": (2_000_000, lambda n: {"input": [5] * n}),
}
_RERANKING = {
    "documents": (2000, lambda n: {"documents": [{"text": LONG * 20}] * n}),
    "too many documents": (60_000, lambda n: {"documents": [{"text": "a"}] * n}),
}
_SCORING = {
    "pairs": (2000, lambda n: {"queries": ["a"] * n, "documents": ["a"] * n}),
    "cosines": (2000, lambda n: {"model": "embedder", "queries": "a", "documents": ["a"] * n}),
}
_TOKENIZING = {
    "characters": (1_000_000, lambda n: {"prompt": "a " * (n // 2), "return_token_strs": True}),
    "messages": (4000, lambda n: {"messages": [HI] * n}),
}
_ROUTES = {  # with the fields that every body has
    "/v1/chat/completions": ({"messages": [HI], "max_tokens": 1}, _CHAT),
    "/v1/completions": ({"prompt": "a", "max_tokens": 1}, _COMPLETION),
    "/v1/messages": ({"messages": [HI], "max_tokens": 1}, _MESSAGE),
    "/v1/messages/count_tokens": ({}, {"thinking blocks": _MESSAGE["thinking blocks"]}),
    "/v1/responses": ({"input": "Hi", "max_output_tokens": 1}, _RESPONSE),
    "/v1/embeddings": ({}, _EMBEDDING),
    "/v1/rerank": ({"query": "a"}, _RERANKING),
    "/v1/score": ({}, _SCORING),
    "/tokenize": ({}, _TOKENIZING),
    "/detokenize": ({}, {"ids": (2_000_000, lambda n: {"tokens": [5] * n})}),
}


def _case(route, common, count, fields):
    return Case(route, count, lambda n: common | fields(n))


CASES = {
    f"{route}: {name}": _case(route, common, *thing)
    for route, (common, things) in _ROUTES.items()
    for name, thing in things.items()
}
CASES["/v1/completions: headers"] = Case(
    "/v1/completions",
    100_000,
    lambda n: {"prompt": "a", "max_tokens": 1},
    lambda n: [(b"x%d" % at, b"a") for at in range(n)],
)

"""All that the SDKs can send changes the prompt, the options or the reply, or is refused by name.

The only exceptions are listed here. An SDK release that adds a field fails this test until the
field is supported, refused or listed.
"""

import re
from dataclasses import replace
from fnmatch import fnmatchcase

import pytest
from anthropic.types.beta import message_create_params as beta
from anthropic.types.message_create_params import MessageCreateParamsBase
from openai.types.chat.completion_create_params import CompletionCreateParamsBase
from openai.types.responses.response_create_params import ResponseCreateParamsBase

from support.agent_replies import MESSAGES, RESPONSES
from support.api_server import ApiServer, generating_model
from support.scripted import Scripted
from support.sdk_types import ABSENT, changes, fields_of, is_required

CHAT = "/v1/chat/completions"
# A template that shows all that it is given.
TEMPLATE = (
    "<tools>{{ tools | tojson }}</tools>{# <tool_call></tool_call><think></think> #}"
    "{% for m in messages %}<|im_start|>{{ m | tojson }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}{{ reasoning_effort }} {{ enable_thinking }}{% endif %}"
)
USER = {"role": "user", "content": "Hello"}
OBJECT = {"type": "object"}

# A path names fields, and objects by their <type>. A pattern also covers what is inside its match.
_OPENAI_BOOKKEEPING = [
    "metadata",
    "user",
    "safety_identifier",
    "service_tier",
    "*prompt_cache_*",
    "store",
]
_UNSHOWN = [
    "*<json_schema>*.name",  # a required identifier, which is shown only with a description
    "*<json_schema>*.strict",  # matters only to a schema that cannot be enforced whole
    *("*format.<text>", "stream_options"),  # the default; and these requests are not streamed
]
_OPENAI_HOSTS = (
    "web_search",
    "file_search",
    "code_interpreter",
    "image_generation",
    "mcp",
    "clock",
)
IGNORED = {
    CHAT: [*_OPENAI_BOOKKEEPING, *_UNSHOWN],
    RESPONSES: [
        *_OPENAI_BOOKKEEPING,
        *_UNSHOWN,
        # More bookkeeping.
        *("access_programs", "storage_routing", "background_options", "*.caller"),
        *("input.*.id", "input.*.status", "input.*.phase", "*.annotations", "*.logprobs"),
        *("input.<shell_call>.environment", "input.<shell_call_output>.max_output_length"),
        # What OpenAI hosts.
        *(f"*.<{name}*>" for name in (*_OPENAI_HOSTS, "program", "container")),
        *("*tools.<tool_search>", "max_tool_calls", "input.<reasoning>.encrypted_content"),
        # The details of a tool's attachment that the model is told it cannot read.
        *("*.output.<input_audio>", "*.output.<input_file>", "*.output.<input_image>"),
        # These say what holds anyway.
        *("*.environment.<local>", "input.*.defer_loading", "*_output>.namespace"),
        "input.<reasoning>.content",  # Its sample has the summary's text, which it replaces.
    ],
    MESSAGES: [
        # Bookkeeping.
        *("metadata", "diagnostics", "user_profile_id", "workspace_id", "inference_geo", "speed"),
        *("service_tier", "*cache_control", "*.<text>.citations", "*.toolset_name", "*.caller"),
        "*.eager_input_streaming",  # arguments are always streamed
        *("*.<thinking>.signature", "thinking.*.block_binding"),  # signatures are not checked
        *(
            "billing_policy",
            "betas",
            "fallbacks",
            "fallback_credit_token",
        ),  # no model here declines
        # What Anthropic hosts.
        *("tools.<web_*>", "tools.<code_execution_*>", "tools.<tool_search_tool_*>", "container"),
        *("mcp_servers", "tools.<mcp_toolset>", "*.<mcp_tool_use>", "tools.<advisor_*>"),
        *("*.<server_tool_use>", "*.<*_tool_result>", "*.<redacted_thinking>"),
        # The details of a tool's attachment that the model is told it cannot read.
        *("*.<tool_result>.content.<browser_state>", "*.<tool_result>.content.<image>"),
        *("*.<tool_result>.content.<document>", "*.<tool_result>.content.*.citations"),
        # These say what holds anyway.
        *("tool_choice.<auto>", "tool_choice.<tool>.disable_parallel_tool_use"),
        # These act only on a long history. test_history_edits.py tries each of their fields.
        "context_management.edits",
    ],
}

FIELDS = {
    CHAT: fields_of(CompletionCreateParamsBase),
    RESPONSES: fields_of(ResponseCreateParamsBase),
    MESSAGES: fields_of(MessageCreateParamsBase) | fields_of(beta.MessageCreateParamsBase),
}
# The histories in which a field that edits them has something to do.
THOUGHT = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}
HISTORIES = {
    "truncation": [{"role": "user", "content": "~" * 750}, THOUGHT, USER],
    "reasoning": [USER, THOUGHT, USER],
}


def tools(route, *names):
    flat = [{"type": "function", "name": name} for name in names]
    return {
        CHAT: [{"type": "function", "function": {"name": name}} for name in names],
        RESPONSES: [*flat, {"type": "tool_search", "execution": "client", "parameters": OBJECT}],
        MESSAGES: [{"name": name, "input_schema": OBJECT} for name in names],
    }[route]


def body_with(route, name, value):
    """A request with this field, and with what the field needs in order to matter."""
    history = "input" if route == RESPONSES else "messages"
    body = {history: [USER], "seed": 0} | ({"max_tokens": 9} if route == MESSAGES else {})
    if name in ("tools", "tool_choice", "parallel_tool_calls"):
        body["tools"] = tools(route, "other") if name == "tools" else tools(route, "a", "b")
    if route == RESPONSES and name in HISTORIES:
        body[history] = HISTORIES[name]
    if name == "parallel_tool_calls":
        body["tool_choice"] = "required"
    if value is ABSENT:
        return body
    if name == "tools":
        value = body[name] + value
    if name == history and isinstance(value, list):
        value = [USER, *value, USER]
    return body | {name: value}


class Walk:
    """Sends each change, and collects the paths of those that had no effect and no refusal."""

    def __init__(self, server, script, route):
        self._server, self._script, self._route = server, script, route
        self._outcomes = {}
        self._enters = True
        self.dropped, self.unnamed, self.working = set(), set(), set()
        self.needed = set()  # the patterns of `IGNORED` that a change has needed
        for name, kind in FIELDS[route].items():
            for change in changes(kind, not is_required(kind), lambda: self._enters):
                self._judge(name, change)

    def _judge(self, name, change):
        path = ".".join((name, *change.path))
        patterns = {each for each in IGNORED[self._route] if fnmatchcase(f"{path}.", f"{each}.*")}
        if patterns and patterns <= self.needed:
            self._enters = False
            return
        outcomes = [self._outcome(body_with(self._route, name, v)) for v in change.values]
        refusals = [text for status, text in outcomes if status != 200]
        differ = len({outcome for outcome in outcomes if outcome[0] == 200}) > 1
        self._enters = differ
        if differ:
            self.working.add(path)
        elif not refusals and patterns:
            self.needed |= patterns
        elif not refusals:
            self.dropped.add(path)
        elif not any(
            step.strip("<>") in text for step in (name, *change.path) for text in refusals
        ):
            self.unnamed.add(path)

    def _outcome(self, body):
        if repr(body) not in self._outcomes:
            response = self._server.http.post(self._route, json=body)
            assert response.status_code < 500, body
            text = response.text
            if response.status_code == 200:
                reply = response.json()
                answer = reply.get("choices") or reply.get("output") or reply.get("content")
                request = replace(self._script.last, id="", client_id="")
                shown = repr([answer, reply.get("context_management")])
                has_timeout = self._script.timeouts[-1] is not None
                text = repr([request, has_timeout]) + re.sub(r"_\w{32,}", "", shown)
            self._outcomes[repr(body)] = response.status_code, text
        return self._outcomes[repr(body)]


@pytest.mark.parametrize("route", FIELDS)
def test_nothing_that_an_sdk_can_send_is_dropped(tiny_model, route):
    script = Scripted()
    script.script = ["<think>Hm.</think>Hello"]
    with ApiServer(generating_model(tiny_model, script, chat_template=TEMPLATE)) as server:
        walk = Walk(server, script, route)
    assert not walk.dropped | walk.unnamed, (
        f"dropped: {walk.dropped}; refused unnamed: {walk.unnamed}"
    )
    assert walk.needed == set(IGNORED[route])
    assert len(walk.working) > 40

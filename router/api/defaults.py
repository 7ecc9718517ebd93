"""What a request gets where it says nothing: the config's values, over the model's own."""

from typing import Any

from ...configs.api import Defaults
from .body import validated
from .schemas import ChatBody, CompletionBody, Generation, Tool
from .template import effort_variables

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_COMPLETION_TOKENS = 16  # as at OpenAI


class RouteDefaults:
    """Raises `InvalidRequest` for a configured value that no request could give."""

    def __init__(self, generation_config: Any, configured: Defaults) -> None:
        values = configured.model_dump(exclude_none=True)
        if (effort := values.pop("reasoning_effort", None)) is not None:
            # As variables, it gives way to a client's own variables too.
            variables = values.get("chat_template_kwargs", {})
            values["chat_template_kwargs"] = variables | effort_variables(effort)
        of_chat = values | {"messages": [{"role": "user"}]}
        if "logprobs" in values:
            of_chat |= {"logprobs": True, "top_logprobs": values["logprobs"]}
        own = _of_model(generation_config)
        self.chat = own | _as_fields(ChatBody, of_chat, "messages")
        self.completion = (
            {"max_tokens": _COMPLETION_TOKENS}
            | own
            | _as_fields(CompletionBody, values | {"prompt": ""}, "prompt")
        )

    def tools(self, given: list[Tool] | None) -> list[Tool] | None:
        return self.chat.get("tools") if given is None else given

    def missing_from(self, body: Generation) -> dict[str, Any]:
        if not isinstance(body, ChatBody):
            return _without(self.completion, body.model_fields_set)
        unwanted = set(body.model_fields_set)
        if body.logprobs is False:
            unwanted.add("top_logprobs")
        if not self.tools(body.tools):
            unwanted.add("tool_choice")
        return _without(self.chat, unwanted)


def _of_model(config: Any) -> dict[str, Any]:
    defaults = {name: getattr(config, name) for name in _SAMPLING}
    defaults["max_tokens"] = config.max_new_tokens
    if config.do_sample is False:
        defaults["temperature"] = 0.0
    return {name: value for name, value in defaults.items() if value is not None}


def _as_fields(shape: type[Generation], values: dict[str, Any], stand_in: str) -> dict[str, Any]:
    fields = {name: value for name, value in values.items() if name in shape.model_fields}
    body = validated(shape, fields)
    return {name: getattr(body, name) for name in fields if name != stand_in}


def _without(values: dict[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in names}

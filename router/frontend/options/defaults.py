"""Resolves a caller's options against a model's defaults, bounds and allow-list."""

from collections.abc import Collection
from typing import Any

from ....configs.api import SETTABLE, RequestSettings
from ....workers.common.protocol.errors import InvalidRequest
from ..conversation import Conversation
from .options import Caller, Options
from .validation import Shape, Strict, check_bound, validated

_GENERATION_CONFIG_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_BOUNDED = ("top_k", "n", "beam_width", "max_tokens", "top_logprobs", "prompt_logprobs")
# The config key that governs an option, where their names differ.
_CONFIG_KEYS = {
    "top_logprobs": "logprobs",
    "prompt_logprobs": "logprobs",
    "logprob_token_ids": "logprobs",
    "structured_outputs": "response_format",
    "enable_thinking": "reasoning_effort",
    "token_ceiling": "max_tokens",
}
# The templates that can show the reasoning of earlier turns do so with one of these.
_KEEP_REASONING = {"preserve_thinking": True, "clear_thinking": False}
_DEFAULT_COMPLETION_TOKENS = 16  # as at OpenAI
_RANDOM_SEED = -1  # as in vLLM and llama.cpp


class OptionRules:
    """Applies one model's defaults, bounds and allow-list to callers' options.

    A request's values override the config's, which override the checkpoint's. The constructor
    raises `InvalidRequest` for a configured default that no request could give.
    """

    def __init__(self, settings: RequestSettings, generation_config: Any, greedy: bool) -> None:
        self._settings = settings
        values = settings.defaults.model_dump(exclude_none=True)
        # The default effort is kept as template variables, so that a client's own override it.
        effort = _effort_variables(values.pop("reasoning_effort", None))
        self._variables = effort | values.pop("chat_template_kwargs", {})
        if "logprobs" in values:
            values |= {"logprobs": True, "top_logprobs": values["logprobs"]}
        from_checkpoint = _checkpoint_defaults(generation_config)
        if greedy:
            _check_greedy(settings.defaults.temperature)
            from_checkpoint["temperature"] = 0.0
        self._conversation = _as_fields(Conversation, values, messages=[{"role": "user"}])
        configured = from_checkpoint | _as_fields(Options, values)
        self._chat = {name: value for name, value in configured.items() if name != "echo"}
        self._completion = {"max_tokens": _DEFAULT_COMPLETION_TOKENS} | configured
        self._completion.pop("thinking_token_budget", None)  # the default budget is for chats

    def for_chat(
        self, conversation: Conversation, options: Options, caller: Caller
    ) -> tuple[Conversation, Options]:
        """Returns the conversation and the options, validated and with defaults filled in."""
        self.check_allowed(conversation.model_fields_set | options.model_fields_set, caller)
        filled = _filled(conversation, self._conversation)
        if not filled.tools:
            filled.tool_choice = conversation.tool_choice
        options = self._resolved(options, self._chat, caller)
        effort = _effort_variables(options.reasoning_effort)
        if options.enable_thinking is not None:
            effort["enable_thinking"] = options.enable_thinking
        kept = _KEEP_REASONING if options.keep_reasoning else {}
        variables = self._variables | effort | kept | (options.chat_template_kwargs or {})
        options.chat_template_kwargs = variables
        return filled, options

    def for_completion(self, options: Options, caller: Caller) -> Options:
        """Validates a completion's options, and returns them with the defaults filled in."""
        self.check_allowed(options.model_fields_set, caller)
        return self._resolved(options, self._completion, caller)

    def _resolved(self, given: Options, defaults: dict[str, Any], caller: Caller) -> Options:
        if given.beam_width is not None and given.use_beam_search is None:
            defaults = defaults | {"use_beam_search": True}
        options = _filled(given, defaults)
        if options.seed == _RANDOM_SEED:
            options.seed = None
        if given.top_logprobs and not options.logprobs:
            raise InvalidRequest(
                f"top_logprobs is {given.top_logprobs}, which needs logprobs true.", "top_logprobs"
            )
        if options.logprob_token_ids:
            if not options.logprobs:
                raise InvalidRequest("logprob_token_ids needs logprobs.", "logprob_token_ids")
            options.logprob_token_ids = list(dict.fromkeys(options.logprob_token_ids))
        for name in _BOUNDED:
            if (value := getattr(given, name)) is not None:
                bound = getattr(self._settings.bounds, _CONFIG_KEYS.get(name, name))
                check_bound(caller.names.get(name, name), value, bound)
        return options

    def check_allowed(self, given: Collection[str], caller: Caller) -> None:
        """Refuses any of the `given` options that `requests.allowed` does not list."""
        if (allowed := self._settings.allowed) is None:
            return
        names_and_keys = (
            (caller.names.get(option, option), _CONFIG_KEYS.get(option, option)) for option in given
        )
        for name, key in sorted(names_and_keys):
            if key in SETTABLE and key not in allowed:
                listed = ", ".join(allowed) or "none"
                raise InvalidRequest(
                    f"{name} may not be set on this server. Allowed: {listed}.", name
                )


def _filled(given: Shape, defaults: dict[str, Any]) -> Shape:
    """Returns a copy with defaults, whose `model_fields_set` still tells what the caller gave."""
    named = given.model_fields_set
    filled = given.model_copy(update={k: v for k, v in defaults.items() if k not in named})
    filled.model_fields_set.intersection_update(named)
    return filled


def _checkpoint_defaults(config: Any) -> dict[str, Any]:
    defaults = {name: getattr(config, name) for name in _GENERATION_CONFIG_KEYS}
    defaults["max_tokens"] = config.max_new_tokens
    if config.do_sample is False:
        defaults["temperature"] = 0.0
    return {name: value for name, value in defaults.items() if value is not None}


def _check_greedy(temperature: float | list[float] | None) -> None:
    temperatures = temperature if isinstance(temperature, list) else [temperature]
    if any(temperatures):
        raise InvalidRequest(
            f"temperature is {temperature}, but speculation.strategy is greedy, which "
            "accepts only 0."
        )


def _as_fields(shape: type[Strict], values: dict[str, Any], **stand_ins: Any) -> dict[str, Any]:
    """Validates the `values` that are fields of `shape`. `stand_ins` fill its required fields."""
    fields = {name: value for name, value in values.items() if name in shape.model_fields}
    checked = validated(shape, fields | stand_ins)
    return {name: getattr(checked, name) for name in fields}


def _effort_variables(effort: str | None) -> dict[str, Any]:
    if effort is None:
        return {}
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"}

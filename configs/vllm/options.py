"""Translates vLLM's options to our config keys, for `LLM`'s keywords and `serve`'s flags."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

from ..api import ToolFormatName
from ..keys import ConfigError
from .unused import REFUSED, WITHOUT_EFFECT

ConfigKeys = dict[str, Any]  # Values by dotted config key.
# The kind of value that a flag takes on the command line.
Takes = Literal["text", "size", "json", "texts", "switch"]


class IgnoredOption(Exception):
    """The option may be given, and has no effect. The message says why."""


@dataclass(frozen=True)
class Option:
    """One of vLLM's options: the value that it takes, and the config keys that a value sets.

    `keys` may raise `IgnoredOption`, or `ConfigError` with what to do instead. `meaning` is for the
    manual: the keys that it sets, or the reason for its `status`.
    """

    takes: Takes
    keys: Callable[[Any], ConfigKeys]
    meaning: str
    status: Literal["works", "has no effect", "is refused"] = "works"


_TAKES: dict[str, Takes] = {"": "switch", "=": "text", "{}": "json", "...": "texts"}
_HARMLESS_VALUES = {
    "nnodes": "1",
    "node_rank": "0",
    "cpu_offload_gb": "0",
}
_LOADERS = ("auto", "safetensors", "fastsafetensors", "runai_streamer", "gguf", "hf", "mistral")
# The methods of `speculative_config` that are not run, unless `_DRAFTERS` lists them.
_OTHER_HEADS = re.compile(r".+_mtp|eagle|medusa|mlp_speculator|dflash2")
# The members of `speculative_config` that only tune how vLLM drafts.
_DRAFT_TUNING = re.compile(
    r"prompt_lookup_.*|suffix_decoding_.*|disable_.*|.*_backend|.*tensor_parallel_size"
    r"|enforce_eager|max_model_len|parallel_drafting|draft_sample_method"
)
_DTYPES = {"half": "float16", "float": "float32"}
_DRAFTERS = {"draft_model": "model", "ngram_gpu": "ngram", "dspark": "dflash"} | {
    f"{family}_mtp": "mtp"
    for family in (
        "deepseek",
        "gemma4",
        "glm4_moe",
        "glm4_moe_lite",
        "nemotron_h",
        "qwen3_5",
        "qwen3_next",
    )
}
_NEUTRAL = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
_TOOL_FORMATS = {name: name for name in get_args(ToolFormatName)} | {
    "granite": "granite3",
    "granite4": "hermes",
    "llama3_json": "llama3",
    "llama4_json": "llama3",
    "llama4_pythonic": "llama4",
    "mistral": "auto",  # one parser for three formats, which the template tells apart
    "openai": "harmony",
    "phi4_mini_json": "phi4_mini",
    "pythonic": "llama4",
    "qwen3_json": "hermes",
    "qwen3_xml": "qwen3_coder",
}
_REASONING_PARSERS = (
    "deepseek_r1",
    "deepseek_v3",
    "deepseek_v4",
    "deepseek_v41",
    "gemma4",
    "glm45",
    "glm47",
    "kimi_k2",
    "kimi_k3",
    "minimax_m2",
    "minimax_m2_append_think",
    "mistral",
    "nano_v3",
    "nemotron_v3",
    "openai_gptoss",
    "qwen3",
)


def _key(key: str, takes: Takes = "text") -> Option:
    """Return an option that copies its value to one config key."""
    return Option(takes, lambda value: {key: value}, f"`{key}`")


def ignored(reason: str, takes: Takes = "switch") -> Option:
    """Return an option that is accepted and has no effect, for the given reason."""

    def keys(_: Any) -> ConfigKeys:
        raise IgnoredOption(reason)

    return Option(takes, keys, reason, "has no effect")


def _refused(advice: str, takes: Takes, harmless: str | None) -> Option:
    """Return an option that is refused with `advice`, unless its value asks for nothing."""

    def keys(value: Any) -> ConfigKeys:
        if value in (False, {}) or str(value) == harmless:
            raise IgnoredOption("that is the default")
        raise ConfigError(advice)

    return Option(takes, keys, advice, "is refused")


def _only(values: tuple[str, ...], reason: str) -> Option:
    """Return an option that has no effect with one of `values`, and is refused with any other."""

    def keys(value: Any) -> ConfigKeys:
        if value in values:
            raise IgnoredOption(reason)
        raise ConfigError(f"{reason}; leave it out")

    meaning = f"{reason}, so any value but {', '.join(values)} is refused"
    return Option("text", keys, meaning, "has no effect")


def _listed(groups: Mapping[str, str]) -> Iterator[tuple[str, Takes, str]]:
    """Yield the name, kind of value and reason of each option in a table of `unused.py`."""
    for reason, words in groups.items():
        for name, ending in re.findall(r"(\w+)(\S*)", words):
            yield name, _TAKES[ending], reason


def _block_size(size: int) -> ConfigKeys:
    if 0 < size < 16:
        raise IgnoredOption("a block has at least 16 tokens, and its size changes no answer")
    return {"block_size": size}


def _image_limit(limits: Mapping[str, Any]) -> ConfigKeys:
    limit = limits.get("image")
    return {"images.max_count": limit.get("count") if isinstance(limit, Mapping) else limit}


def _kv_connector(config: Mapping[str, Any]) -> ConfigKeys:
    extra = config.get("kv_connector_extra_config")
    size = extra.get("cpu_bytes_to_use_per_rank") if isinstance(extra, Mapping) else None
    if config.get("kv_connector") != "SimpleCPUOffloadConnector" or not isinstance(
        size, int | float
    ):
        raise ConfigError("set kv_host_gb, kv_disk.path or prefill_workers")
    return {"kv_host_gb": size / 2**30}


def _media_io(config: Mapping[str, Any]) -> ConfigKeys:
    if config.get("image"):
        raise ConfigError("images are decoded in one way; leave out `image`")
    raise IgnoredOption("a request with audio or video is refused")


def _structured_outputs(config: Mapping[str, Any]) -> ConfigKeys:
    for name, value in config.items():
        if name == "reasoning_parser":
            _check_reasoning_parser(value)
        elif name != "backend" and value:
            raise ConfigError(f"leave out {name}; a request's own schema or grammar can say that")
    raise IgnoredOption("llguidance enforces every grammar")


def _usage_always(forced: bool) -> ConfigKeys:
    options = {"include_usage": True, "continuous_usage_stats": True}
    return {"requests.defaults.stream_options": options} if forced else {}


def _tools_without_choice(excluded: bool) -> ConfigKeys:
    reason = "the prompt never has the tools under tool_choice none"
    raise IgnoredOption(reason) if excluded else ConfigError(reason)


def _adapters(modules: list[Any]) -> ConfigKeys:
    """Translate `lora_modules`, whose entries are `name=path` or mappings with those two keys."""
    pairs = [
        (each.get("name"), each.get("path")) if isinstance(each, Mapping) else each.split("=", 1)
        for each in modules
    ]
    if not all(len(pair) == 2 and all(pair) for pair in pairs):
        raise ConfigError('give each adapter as NAME=FOLDER, or as {"name": ..., "path": ...}')
    return {"lora.adapters": dict(pairs)}


def _generation_config(source: str) -> ConfigKeys:
    if source not in ("auto", "vllm"):
        raise ConfigError("give the values with --override-generation-config")
    return _sampling_defaults(_NEUTRAL if source == "vllm" else {})


def _names(given: str | list[str]) -> ConfigKeys:
    first, *others = [given] if isinstance(given, str) else given
    return {"served_model_name": first} | ({"aliases": others} if others else {})


def _check_reasoning_parser(name: str) -> None:
    if name not in _REASONING_PARSERS:
        raise ConfigError(
            f"that reasoning is not parsed; known are {', '.join(_REASONING_PARSERS)}"
        )


def _reasoning_parser(name: str) -> ConfigKeys:
    _check_reasoning_parser(name)
    raise IgnoredOption("reasoning is always parsed, in the form that the chat template shows")


def _sampling_defaults(config: Mapping[str, Any]) -> ConfigKeys:
    names = {"max_new_tokens": "max_tokens"}
    return {f"requests.defaults.{names.get(name, name)}": value for name, value in config.items()}


def _speculation(config: Mapping[str, Any]) -> ConfigKeys:
    names = {
        "method": "drafter",
        "model": "draft_model",
        "revision": "draft_revision",
        "num_speculative_tokens": "max_drafts",
    }
    keys = {names.get(n, n): v for n, v in config.items() if not _DRAFT_TUNING.fullmatch(n)}
    if keys.pop("rejection_sample_method", None) == "synthetic":
        raise ConfigError("synthetic acceptance changes answers; leave it out")
    method = str(keys.get("drafter") or "auto")
    drafter = _DRAFTERS.get(method, method)
    if _OTHER_HEADS.fullmatch(drafter):
        raise IgnoredOption(f"{method} heads are not run; drafts come from lookups instead")
    if drafter == "dflash" and not keys.get("draft_model"):
        raise IgnoredOption(f"a {method} head runs only from a checkpoint of its own, as `model`")
    return {"speculation": keys | {"drafter": drafter}}


def _tool_parser(name: str) -> ConfigKeys:
    if name not in _TOOL_FORMATS:
        known = ", ".join(sorted(_TOOL_FORMATS))
        raise ConfigError(
            f"leave it out, and the chat template tells the format; known are {known}"
        )
    return {"requests.tool_format": _TOOL_FORMATS[name]}


# Of two flags that set one key, the later in this table wins.
OPTIONS: dict[str, Option] = {
    "allowed_media_domains": _key("images.allowed_hosts", "texts"),
    "allowed_origins": _key("api.cors_origins", "json"),
    "block_size": Option("size", _block_size, "`block_size`; one under 16 has no effect"),
    "chat_template": _key("requests.chat_template"),
    "data_parallel_size": _key("workers"),
    "default_chat_template_kwargs": _key("requests.defaults.chat_template_kwargs", "json"),
    "device_memory_utilization": _key("gpu_memory_utilization"),
    "dtype": Option(
        "text", lambda d: {"dtype": _DTYPES.get(d, str(d).removeprefix("torch."))}, "`dtype`"
    ),
    "enable_force_include_usage": Option(
        "switch", _usage_always, "`requests.defaults.stream_options`"
    ),
    "enable_lora": Option(
        "switch", lambda enabled: {"lora.folder": "/"} if enabled else {}, "`lora.folder`"
    ),
    "enable_prefix_caching": _key("requests.prefix_caching", "switch"),
    "enforce_eager": Option(
        "switch", lambda eager: {"graphs.enabled": not eager}, "`graphs.enabled`"
    ),
    "generation_config": Option(
        "text", _generation_config, "`requests.defaults`; it takes auto or vllm"
    ),
    "gpu_memory_utilization": _key("gpu_memory_utilization"),
    "hf_overrides": _key("hf_overrides", "json"),
    "kv_cache_dtype": Option(
        "text",
        lambda name: {"kv_cache_dtype": "fp8" if name == "fp8_e4m3" else name},
        "`kv_cache_dtype`",
    ),
    "kv_cache_memory_bytes": Option(
        "size", lambda size: {"kv_cache_gb": size / 2**30}, "`kv_cache_gb`"
    ),
    "kv_transfer_config": Option(
        "json",
        _kv_connector,
        "`kv_host_gb`, from SimpleCPUOffloadConnector's cpu_bytes_to_use_per_rank; any other "
        "connector is refused",
    ),
    "kv_offloading_size": _key("kv_host_gb"),
    "limit_mm_per_prompt": Option("json", _image_limit, "`images.max_count`"),
    "language_model_only": Option(
        "switch", lambda only: {"images.max_count": 0} if only else {}, "`images.max_count`"
    ),
    "logprobs_mode": _key("requests.logprobs_mode"),
    "lora_modules": Option("texts", _adapters, "`lora.adapters`"),
    "max_logprobs": Option(
        "size",
        lambda n: {"requests.bounds.logprobs": 2**31 if n < 0 else n},
        "`requests.bounds.logprobs`",
    ),
    "max_lora_rank": _key("lora.max_rank"),
    "max_loras": _key("lora.max_resident"),
    "max_model_len": Option(
        "size", lambda n: {"max_context_tokens": None if n == -1 else n}, "`max_context_tokens`"
    ),
    "max_num_batched_tokens": _key("max_step_tokens", "size"),
    "max_num_seqs": _key("max_running_sequences"),
    "mm_processor_kwargs": Option(
        "json",
        lambda options: {f"images.processor.{name}": value for name, value in options.items()},
        "`images.processor`",
    ),
    "model_impl": Option(
        "text", lambda name: {"model_impl": "native" if name == "vllm" else name}, "`model_impl`"
    ),
    "otlp_traces_endpoint": _key("otlp_endpoint"),
    "override_generation_config": Option("json", _sampling_defaults, "`requests.defaults`"),
    "pipeline_parallel_size": _key("pipeline_parallel_size"),
    "quantization": _key("quantization"),
    "return_sampling_mask": _key("requests.return_sampling_mask", "switch"),
    "revision": _key("revision"),
    "root_path": _key("http_options.root_path"),
    "served_model_name": Option("texts", _names, "`served_model_name`, and `aliases` for the rest"),
    "shutdown_timeout": _key("shutdown_grace_s"),
    "speculative_config": Option(
        "json",
        _speculation,
        "[`speculation`](speculation.md#heads). The methods `eagle`, `medusa` and "
        "`mlp_speculator`, and other families' `_mtp` methods, have no effect.",
    ),
    "ssl_ca_certs": _key("http_options.ssl_ca_certs"),
    "ssl_certfile": _key("http_options.ssl_certfile"),
    "ssl_keyfile": _key("http_options.ssl_keyfile"),
    "tensor_parallel_size": _key("tensor_parallel_size"),
    "tool_call_parser": Option("text", _tool_parser, "`requests.tool_format`"),
    "weight_transfer_config": Option(
        "json",
        lambda config: {f"weight_updates.{n}": v for n, v in config.items()},
        "`weight_updates`",
    ),
    **{name: ignored(reason, takes) for name, takes, reason in _listed(WITHOUT_EFFECT)},
    # Whether these are refused depends on their value.
    "config_format": _only(("auto", "hf", "mistral"), "the config is read from config.json"),
    "load_format": _only(_LOADERS, "the files tell how to load them"),
    "mamba_ssm_cache_dtype": _only(("auto", "float32"), "recurrent state is always float32"),
    "response_role": _only(("assistant",), "an answer is always the assistant's"),
    # For Mistral's models, `mistral` is what vLLM's `auto` chooses.
    "tokenizer_mode": _only(
        ("auto", "hf", "mistral"),
        "prompts come from the model's chat template and transformers' tokenizer",
    ),
    "exclude_tools_when_tool_choice_none": Option(
        "switch", _tools_without_choice, "the prompt never has those tools", "has no effect"
    ),
    "media_io_kwargs": Option(
        "json",
        _media_io,
        "audio and video are refused, and so are options for images",
        "has no effect",
    ),
    "reasoning_parser": Option(
        "text",
        _reasoning_parser,
        "reasoning is always parsed; an unknown parser is refused",
        "has no effect",
    ),
    "structured_outputs_config": Option(
        "json",
        _structured_outputs,
        "llguidance enforces every grammar; a member that changes answers is refused",
        "has no effect",
    ),
    **{
        name: _refused(advice, takes, _HARMLESS_VALUES.get(name))
        for name, takes, advice in _listed(REFUSED)
    },
}


def from_vllm(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return nested settings from any mix of vLLM's keywords and ours. None means not given."""
    settings: dict[str, Any] = {}
    for name, value in given.items():
        try:
            keys = {} if value is None else OPTIONS.get(name, _key(name)).keys(value)
        except IgnoredOption:
            continue
        except ConfigError as error:
            raise ConfigError(f"{name} is {value!r}, which is not supported: {error}") from None
        for key, translated in keys.items():
            _merge(settings, key.split("."), translated, name)
    return settings


def _merge(section: dict[str, Any], path: list[str], value: Any, name: str) -> None:
    """Set `value` at `path`, or raise if the option `name` contradicts an earlier one."""
    key, *rest = path
    if rest:
        _merge(section.setdefault(key, {}), rest, value, name)
    # `hf_overrides` is set whole, because None is a real value inside it.
    elif isinstance(value, Mapping) and value and key != "hf_overrides":
        for inner, item in value.items():
            _merge(section.setdefault(key, {}), [inner], item, name)
    elif value is not None and section.setdefault(key, value) != value:
        raise ConfigError(f"{name} sets {key} to {value!r}, but it is {section[key]!r} already")

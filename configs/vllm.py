"""Translates vLLM's options to our config keys, for `LLM`'s keywords and `serve`'s flags."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

from .api import ToolFormatName
from .keys import ConfigError

ConfigKeys = dict[str, Any]  # Values by dotted config key.
# The kind of value that a flag takes on the command line.
Takes = Literal["text", "size", "json", "texts", "switch"]


class IgnoredOption(Exception):
    """The option may be given, and has no effect. The message says why."""


@dataclass(frozen=True)
class Option:
    """One of vLLM's options: the value that it takes, and the config keys that a value sets."""

    takes: Takes
    keys: Callable[
        [Any], ConfigKeys
    ]  # raises `IgnoredOption`, or `ConfigError` with what to do instead


_DTYPES = {"half": "float16", "float": "float32"}
_DRAFTERS = {"draft_model": "model"}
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
    "nemotron_v3",
    "openai_gptoss",
    "qwen3",
)


def _key(key: str, takes: Takes = "text") -> Option:
    """Return an option that copies its value to one config key."""
    return Option(takes, lambda value: {key: value})


def ignored(reason: str, takes: Takes = "switch") -> Option:
    """Return an option that is accepted and has no effect, for the given reason."""

    def keys(_: Any) -> ConfigKeys:
        raise IgnoredOption(reason)

    return Option(takes, keys)


def _refused(advice: str, takes: Takes = "text", unless: object = None) -> Option:
    """Return an option that is refused with `advice`, except when its value is `unless`."""

    def keys(value: Any) -> ConfigKeys:
        if str(value) == str(unless):
            raise IgnoredOption("that is the default")
        raise ConfigError(advice)

    return Option(takes, keys)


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


def _reasoning_parser(name: str) -> ConfigKeys:
    if name not in _REASONING_PARSERS:
        raise ConfigError(
            f"that reasoning is not parsed; known are {', '.join(_REASONING_PARSERS)}"
        )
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
    keys = {names.get(n, n): v for n, v in config.items() if not n.startswith("prompt_lookup_")}
    drafter = keys.get("drafter", "model")
    return {"speculation": keys | {"drafter": _DRAFTERS.get(drafter, drafter)}}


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
    "block_size": _key("block_size", "size"),
    "chat_template": _key("requests.chat_template"),
    "data_parallel_size": _key("workers"),
    "default_chat_template_kwargs": _key("requests.defaults.chat_template_kwargs", "json"),
    "dtype": Option("text", lambda d: {"dtype": _DTYPES.get(d, str(d).removeprefix("torch."))}),
    "enable_lora": Option("switch", lambda enabled: {"lora.folder": "/"} if enabled else {}),
    "enable_prefix_caching": _key("requests.prefix_caching", "switch"),
    "enforce_eager": Option("switch", lambda eager: {"graphs.enabled": not eager}),
    "generation_config": Option("text", _generation_config),
    "gpu_memory_utilization": _key("gpu_memory_utilization"),
    "hf_overrides": _key("hf_overrides", "json"),
    "kv_cache_dtype": _key("kv_cache_dtype"),
    "kv_cache_memory_bytes": Option("size", lambda size: {"kv_cache_gb": size / 2**30}),
    "kv_offloading_size": _key("kv_host_gb"),
    "limit_mm_per_prompt": Option("json", lambda limits: {"images.max_count": limits.get("image")}),
    "lora_modules": Option("texts", _adapters),
    "max_logprobs": Option("size", lambda n: {"requests.bounds.logprobs": 2**31 if n < 0 else n}),
    "max_lora_rank": _key("lora.max_rank"),
    "max_loras": _key("lora.max_resident"),
    "max_model_len": Option("size", lambda n: {"max_context_tokens": None if n == -1 else n}),
    "max_num_batched_tokens": _key("max_step_tokens", "size"),
    "max_num_seqs": _key("max_running_sequences"),
    "otlp_traces_endpoint": _key("otlp_endpoint"),
    "override_generation_config": Option("json", _sampling_defaults),
    "quantization": _key("quantization"),
    "revision": _key("revision"),
    "root_path": _key("http_options.root_path"),
    "served_model_name": Option("texts", _names),
    "shutdown_timeout": _key("shutdown_grace_s"),
    "speculative_config": Option("json", _speculation),
    "ssl_ca_certs": _key("http_options.ssl_ca_certs"),
    "ssl_certfile": _key("http_options.ssl_certfile"),
    "ssl_keyfile": _key("http_options.ssl_keyfile"),
    "tensor_parallel_size": _key("tensor_parallel_size"),
    "tool_call_parser": Option("text", _tool_parser),
    "reasoning_parser": Option("text", _reasoning_parser),
    "async_scheduling": ignored("a GPU's next step is always built while one runs"),
    "attention_backend": ignored("there is one for each device", "text"),
    "chat_template_content_format": ignored("the template is given what it takes", "text"),
    "disable_custom_all_reduce": ignored("ranks use NCCL alone"),
    "disable_log_requests": ignored("no prompt is logged; log_requests=false drops the lines"),
    "disable_log_stats": ignored("no statistics are logged"),
    "disable_uvicorn_access_log": ignored("log_requests=false turns off the request log"),
    "distributed_executor_backend": ignored("Ray places the ranks", "text"),
    "enable_auto_tool_choice": ignored("tool calls are always parsed"),
    "enable_chunked_prefill": ignored("prompts are always chunked, which changes no answer"),
    "enable_log_requests": ignored("every request is logged"),
    "enable_offline_docs": ignored("/docs needs no network"),
    "enable_prompt_tokens_details": ignored("usage always has cached_tokens"),
    "enable_request_id_headers": ignored("every response has x-request-id"),
    "guided_decoding_backend": ignored("llguidance enforces every grammar", "text"),
    "language_model_only": ignored("limit_mm_per_prompt refuses images"),
    "max_cpu_loras": ignored("adapters that are not resident are read from their files", "text"),
    "scheduling_policy": ignored("a request's priority always counts", "text"),
    "seed": ignored("a request without a seed gets a random one", "text"),
    "swap_space": ignored("kv_host_gb sets the host memory for KV", "text"),
    "trust_remote_code": ignored("a model's own code is never run"),
    "allowed_local_media_path": _refused("send images as data: URLs"),
    "compilation_config": _refused("set graphs.batch_sizes and graphs.token_counts"),
    "cpu_offload_gb": _refused("use --quantization or --tensor-parallel-size to fit", unless=0),
    "download_dir": _refused("set $HF_HUB_CACHE"),
    "enable_expert_parallel": _refused("--tensor-parallel-size splits experts", "switch", False),
    "enable_sleep_mode": _refused("use autoscaling to free GPUs", "switch", False),
    "hf_token": _refused("set $HF_TOKEN"),
    "kv_transfer_config": _refused("set kv_host_gb, kv_disk.path or prefill_workers"),
    "load_format": _refused("the files tell: safetensors or GGUF", unless="auto"),
    "middleware": _refused("put a proxy in front of the server"),
    "pipeline_parallel_size": _refused("use --tensor-parallel-size, which spans nodes", unless=1),
    "return_tokens_as_token_ids": _refused("send it as a request field", "switch", False),
    "tokenizer": _refused("put its files in the model's folder; a GGUF file has its own"),
    "tokenizer_mode": _refused("the model needs a tokenizer.json", unless="auto"),
    "uvicorn_log_level": _refused("use --log-level"),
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

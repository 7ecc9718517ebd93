"""vLLM's names for a model's settings, as one table onto ours."""

from collections.abc import Callable, Mapping
from typing import Any

from .keys import ConfigError

Keys = dict[str, Any]  # by dotted key

_DTYPES = {"half": "float16", "float": "float32"}
_DRAFTERS = {"draft_model": "model"}


def _key(key: str) -> Callable[[Any], Keys]:
    return lambda value: {key: value}


def _only(name: str, accepted: object, reason: str) -> Callable[[Any], Keys]:
    def check(value: Any) -> Keys:
        if value != accepted:
            raise ConfigError(f"{name} is {value!r}, but {reason}; leave it out")
        return {}

    return check


def _speculation(config: Mapping[str, Any]) -> Keys:
    names = {
        "method": "drafter",
        "model": "draft_model",
        "revision": "draft_revision",
        "num_speculative_tokens": "max_drafts",
    }
    keys = {names.get(n, n): v for n, v in config.items() if not n.startswith("prompt_lookup_")}
    drafter = keys.get("drafter", "model")
    return {"speculation": keys | {"drafter": _DRAFTERS.get(drafter, drafter)}}


def _generation(config: Mapping[str, Any]) -> Keys:
    names = {"max_new_tokens": "max_tokens"}
    return {f"requests.defaults.{names.get(name, name)}": value for name, value in config.items()}


VLLM_NAMES: dict[str, Callable[[Any], Keys]] = {
    "allowed_media_domains": _key("images.allowed_hosts"),
    "chat_template": _key("requests.chat_template"),
    "disable_log_stats": lambda _: {},
    "dtype": lambda dtype: {"dtype": _DTYPES.get(dtype, str(dtype).removeprefix("torch."))},
    "enable_chunked_prefill": lambda _: {},  # chunks change no answer
    "enable_lora": lambda enabled: {"lora.folder": "/"} if enabled else {},
    "enforce_eager": lambda eager: {"graphs.enabled": not eager},
    "kv_cache_memory_bytes": lambda size: {"kv_cache_gb": size / 2**30},
    "limit_mm_per_prompt": lambda counts: {"images.max_count": counts.get("image")},
    "max_logprobs": lambda most: {"requests.bounds.logprobs": 2**31 if most == -1 else most},
    "max_lora_rank": _key("lora.max_rank"),
    "max_loras": _key("lora.max_resident"),
    "max_model_len": _key("max_context_tokens"),
    "max_num_batched_tokens": _key("max_step_tokens"),
    "max_num_seqs": _key("max_running_sequences"),
    "override_generation_config": _generation,
    "speculative_config": _speculation,
    "tensor_parallel_size": _only("tensor_parallel_size", 1, "a model runs on one device"),
    "trust_remote_code": lambda _: {},  # a model's own code is never run
}


def from_vllm(given: Mapping[str, Any]) -> dict[str, Any]:
    """Nested settings, from any mix of vLLM's names and ours. None means not given."""
    settings: dict[str, Any] = {}
    for name, value in given.items():
        if value is not None:
            for key, translated in VLLM_NAMES.get(name, _key(name))(value).items():
                _merge(settings, key.split("."), translated, name)
    return settings


def _merge(section: dict[str, Any], path: list[str], value: Any, name: str) -> None:
    key, *rest = path
    if rest:
        _merge(section.setdefault(key, {}), rest, value, name)
    elif isinstance(value, Mapping) and value:
        for inner, item in value.items():
            _merge(section.setdefault(key, {}), [inner], item, name)
    elif value is not None and section.setdefault(key, value) != value:
        raise ConfigError(f"{name} sets {key} to {value!r}, but it is {section[key]!r} already")

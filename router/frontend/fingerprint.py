"""A fingerprint names what gave an answer: a model's version, its settings and any adapter.

`run-batch` stores fingerprints, so a later release must compute the same ones.
"""

import json
from hashlib import sha256
from typing import Any

from ...configs.encoder import EncoderSettings
from ...configs.settings import ModelSettings
from ...workers.common.protocol.requests import Adapter

HEADER = "x-model-fingerprint"

_PARTS = ("version (the weights, config or tokenizer)", "settings", "adapter")
_DIGITS = 16
_PRECISION = {"dtype", "quantization", "kv_cache_dtype", "cpu_products", "model_impl"}
# These refuse a request or affect only its speed. A template counts by its text, not its path.
_IRRELEVANT_SETTINGS = {"allowed", "bounds", "prefix_caching", "chat_template"}
_OTHER_IMAGE_SETTINGS = {"feature_cache_mb", "fetch_timeout_s", "processor"}


def generation_settings_digest(model: ModelSettings, template_source: str) -> str:
    """Returns a digest of the settings that change a generating model's answers.

    Settings at their defaults are left out, so that a new setting changes no digest.
    """
    requests = model.requests
    engine = model.model_dump(include=_PRECISION, exclude_defaults=True)
    # A tool's image that is beyond a limit is left out of the prompt, so the limits count too.
    images = model.images.model_dump(exclude=_OTHER_IMAGE_SETTINGS, exclude_defaults=True)
    engine |= {f"images.{name}": value for name, value in images.items()}
    if processor := model.images.processor.model_dump(exclude_none=True):
        engine["images.processor"] = processor
    return _digest(
        engine,
        model.speculation.model_dump(include={"strategy", "verify_window"}, exclude_defaults=True),
        requests.model_dump(exclude=_IRRELEVANT_SETTINGS, exclude_defaults=True),
        requests.bounds.max_tokens,
        requests.chat_template and template_source,
    )


def encoder_settings_digest(encoder: EncoderSettings) -> str:
    """Returns a digest of the settings that change an encoder's answers.

    The context length matters only where inputs are truncated to it. `cpu_products` is left out
    unless it rounds, so that the digests of earlier releases stay valid.
    """
    cut_at = encoder.max_context_tokens if encoder.truncate else None
    rounding = [encoder.cpu_products] if encoder.cpu_products == "bfloat16" else []
    return _digest(encoder.dtype, cut_at, *rounding)


def fingerprint(version: str, settings_digest: str, adapter: Adapter | None = None) -> str:
    """Returns the value of the `x-model-fingerprint` header."""
    parts = [version, settings_digest]
    if adapter:
        parts.append(adapter.digest.hex())
    return ".".join(parts)


def differing_parts(first: str, second: str) -> list[str]:
    """Returns the names of the parts in which two fingerprints differ."""
    ours, theirs = (dict(zip(_PARTS, each.split("."), strict=False)) for each in (first, second))
    return [part for part in _PARTS if ours.get(part) != theirs.get(part)]


def _digest(*values: Any) -> str:
    return sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:_DIGITS]

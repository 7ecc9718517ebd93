"""Converts vLLM's prompts, messages and parameters to the front end's."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, TypeVar

from ...router.frontend.options.unsupported import unsupported_fields
from ...router.frontend.options.validation import shown
from ...workers.common.protocol.errors import InvalidRequest
from .images import data_url
from .params import Prompts, SamplingParams

Item = TypeVar("Item")

# These parameters only affect how results are written.
_RESULT_OPTIONS = {"detokenize", "spaces_between_special_tokens"}
_WITHOUT_EFFECT = {
    "flat_logprobs",
    "skip_clone",
    "skip_reading_prefix_cache",
    "stream_interval",
    *unsupported_fields(SamplingParams),  # A value that asks for something has been refused.
}
# An image is known by its content, so `multi_modal_uuids` changes nothing.
_PROMPT_KEYS = {"prompt", "prompt_token_ids", "cache_salt", "type"}
_PROMPT_KEYS |= {"multi_modal_data", "multi_modal_uuids"}
_TOKENIZER_OPTIONS = ("add_special_tokens", "truncate_prompt_tokens", "truncation_side")
# These have other names or forms in the front end's options.
_TRANSLATED = {"logprobs", "prompt_logprobs", "structured_outputs"}


def as_prompts(prompts: Prompts) -> list[Any]:
    """Return a list of prompts, given either one prompt or several."""
    if isinstance(prompts, str | Mapping):
        return [prompts]
    listed = list(prompts)
    return [listed] if listed and isinstance(listed[0], Integral) else listed


def for_each(name: str, given: Item | Sequence[Item], count: int) -> list[Item]:
    """Return a value for each of `count` prompts, given one for all or a list of them."""
    if not isinstance(given, list | tuple):
        return [given] * count  # type: ignore[list-item]
    if len(given) != count:
        raise ValueError(f"{name} has {len(given)} items, but there are {count} prompts")
    return list(given)


def without_none(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def content_of(prompt: Any, takes_images: bool = False) -> str | list[int]:
    """Return a prompt's text or token ids."""
    if isinstance(prompt, Mapping):
        if prompt.get("multi_modal_data") and not takes_images:
            raise InvalidRequest("A prompt has multi_modal_data, which only generate takes.")
        if unknown := sorted({*prompt} - _PROMPT_KEYS):
            raise InvalidRequest(
                f"A prompt has the key {unknown[0]!r}; it takes prompt or prompt_token_ids, and "
                "multi_modal_data and cache_salt."
            )
        prompt = prompt.get("prompt_token_ids", prompt.get("prompt"))
    if isinstance(prompt, str):
        return str(prompt)
    ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if not isinstance(ids, list | tuple) or not all(isinstance(id, Integral) for id in ids):
        raise InvalidRequest(f"A prompt is {shown(repr(prompt))}; give a text or token ids.")
    return [int(id) for id in ids]


def salt_of(prompt: Any) -> dict[str, Any]:
    salt = prompt.get("cache_salt") if isinstance(prompt, Mapping) else None
    return {} if salt is None else {"cache_salt": salt}


def with_image_urls(message: Any) -> Any:
    """Replace each PIL image in the message, which vLLM accepts as a part, with a data URL."""
    if not isinstance(message, Mapping) or not isinstance(message.get("content"), list):
        return message
    return {**message, "content": [_as_url_part(part) for part in message["content"]]}


def _as_url_part(part: Any) -> Any:
    if not isinstance(part, Mapping) or "image_pil" not in part:
        return part
    url = data_url(part["image_pil"], "image_pil")
    return {"type": "image_url", "image_url": {"url": url}}


def input_fields(
    tokenization_kwargs: Mapping[str, Any] | None, mm_processor_kwargs: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Return the fields of `Options` for vLLM's two arguments that say how prompts are read."""
    fields = dict(tokenization_kwargs or {})
    if unknown := sorted(fields.keys() - _TOKENIZER_OPTIONS):
        accepted = ", ".join(_TOKENIZER_OPTIONS)
        raise ValueError(f"tokenization_kwargs has the key {unknown[0]!r}; it takes {accepted}")
    if mm_processor_kwargs:
        fields["mm_processor_kwargs"] = dict(mm_processor_kwargs)
    return fields


def option_fields(params: SamplingParams | None, vocabulary: int) -> dict[str, Any]:
    """Return the fields of `Options` for the parameters that the caller set."""
    if params is None:
        return {}
    given = params.model_fields_set | {"max_tokens"}
    names = given - _RESULT_OPTIONS - _TRANSLATED - _WITHOUT_EFFECT
    fields = {name: getattr(params, name) for name in names} | {"shorten_to_context": True}
    counts = [count for count in (params.logprobs, params.prompt_logprobs) if count is not None]
    if counts:
        fields |= {"logprobs": True, "top_logprobs": vocabulary if -1 in counts else max(counts)}
    elif params.logprob_token_ids:
        fields["logprobs"] = True
    if params.prompt_logprobs is not None:
        fields["echo"] = True
    if params.structured_outputs:
        fields |= params.structured_outputs.as_options()
    return fields

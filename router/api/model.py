"""A generating model as the HTTP layer knows it: everything but its weights."""

import copy
from pathlib import Path
from typing import Any, Self

from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from ...configs.api import RequestSettings
from ...configs.base import Checkpointed
from ...configs.images import ImageSettings
from ...workers.protocol.requests import Adapter
from ..service import Generator
from .reasoning import CLOSER
from .template import ChatTemplate
from .tokenizer import Tokenizer
from .vision import Vision

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class GeneratingModel:
    def __init__(
        self,
        name: str,
        checkpoint: Checkpointed,
        settings: RequestSettings,
        generator: Generator,
        images: ImageSettings | None = None,
    ) -> None:
        self.name = name
        self.settings = settings
        self.generator = generator
        self.adapter: Adapter | None = None
        self.parent: str | None = None  # of an adapter
        self.vision = Vision.of(checkpoint, images or ImageSettings())
        pretrained = AutoTokenizer.from_pretrained(
            checkpoint.model, revision=checkpoint.revision, trust_remote_code=False
        )
        if self.vision:
            pretrained.chat_template = self.vision.chat_template or pretrained.chat_template
        if settings.chat_template is not None:
            pretrained.chat_template = Path(settings.chat_template).read_text("utf-8-sig")
        self.tokenizer = Tokenizer(pretrained, settings.start_token_id)
        self.template = ChatTemplate(pretrained, settings.tool_format)
        self.thinks = self.template.mentions_thinking or self.tokenizer.tag_id(CLOSER) is not None
        config = _generation_config(checkpoint)
        self.defaults = _own_defaults(config) | settings.defaults.model_dump(exclude_none=True)
        own_ends = _as_set(config.eos_token_id) | _as_set(pretrained.eos_token_id)
        ends = settings.end_token_ids
        self.end_token_ids = own_ends if ends is None else frozenset(ends)
        self._check_token_settings()

    def under(self, adapter: Adapter) -> Self:
        adapted = copy.copy(self)
        adapted.name, adapted.adapter, adapted.parent = adapter.name, adapter, self.name
        return adapted

    def template_variables(self, given: dict[str, Any] | None) -> dict[str, Any]:
        return self.defaults.get("chat_template_kwargs", {}) | (given or {})

    def _check_token_settings(self) -> None:
        for key in ("start_token_id", "end_token_ids", "extra_stop_token_ids"):
            highest = max(_as_set(getattr(self.settings, key)), default=0)
            if highest >= self.tokenizer.size:
                raise ValueError(
                    f"requests.{key} holds {highest}, but the ids of {self.name} are 0 to "
                    f"{self.tokenizer.size - 1}"
                )


def _generation_config(checkpoint: Checkpointed) -> Any:
    try:
        return GenerationConfig.from_pretrained(
            checkpoint.model, revision=checkpoint.revision or "main"
        )
    except OSError:
        config = AutoConfig.from_pretrained(
            checkpoint.model, revision=checkpoint.revision, trust_remote_code=False
        )
        return GenerationConfig.from_model_config(config)


def _own_defaults(config: Any) -> dict[str, Any]:
    defaults = {name: getattr(config, name) for name in _SAMPLING}
    defaults["max_tokens"] = config.max_new_tokens
    if config.do_sample is False:
        defaults["temperature"] = 0.0
    return {name: value for name, value in defaults.items() if value is not None}


def _as_set(ids: int | list[int] | tuple[int, ...] | None) -> frozenset[int]:
    return frozenset([ids] if isinstance(ids, int) else ids or ())

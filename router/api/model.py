"""A generating model as the HTTP layer knows it: everything but its weights."""

import copy
from pathlib import Path
from typing import Any, Self

from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from ...configs.api import Limits, RequestSettings
from ...configs.base import Checkpointed
from ...configs.images import ImageSettings
from ...workers.protocol.errors import InvalidRequest
from ...workers.protocol.requests import Adapter
from ..frontend.service import Generator
from .defaults import RouteDefaults
from .grammars import Grammar
from .reasoning import CLOSER, Thinking
from .schemas import ChatBody
from .template import ChatTemplate
from .tokenizer import Tokenizer
from .tools import tool_use
from .vision import Vision

_UNLIMITED = Limits(schema_bytes=2**62, schema_properties=2**62)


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
        try:
            self.defaults = RouteDefaults(config, settings.defaults)
            self._check_default_schemas()
        except InvalidRequest as error:
            raise ValueError(f"requests.defaults: {error}") from None
        own_ends = _as_set(config.eos_token_id) | _as_set(pretrained.eos_token_id)
        ends = settings.end_token_ids
        self.end_token_ids = own_ends if ends is None else frozenset(ends)
        self._check_token_settings()

    def under(self, adapter: Adapter) -> Self:
        adapted = copy.copy(self)
        adapted.name, adapted.adapter, adapted.parent = adapter.name, adapter, self.name
        return adapted

    def template_variables(self, given: dict[str, Any] | None) -> dict[str, Any]:
        return self.defaults.chat.get("chat_template_kwargs", {}) | (given or {})

    def _check_default_schemas(self) -> None:
        body = ChatBody.model_construct(**self.defaults.chat)
        use = tool_use(body) if body.tools else None
        grammar = Grammar(self.tokenizer, _UNLIMITED)
        grammar.of_chat(body, Thinking.OVER, use, self.template.tool_format)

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


def _as_set(ids: int | list[int] | tuple[int, ...] | None) -> frozenset[int]:
    return frozenset([ids] if isinstance(ids, int) else ids or ())

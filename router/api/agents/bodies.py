"""What the bodies of the Responses and Messages APIs share."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, get_args

from pydantic import (
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    GetPydanticSchema,
)
from pydantic_core import CoreSchema, core_schema

from ....configs.api import TokenBudget
from ....configs.images import ProcessorOptions
from ....workers.common.protocol.errors import InvalidRequest
from ...frontend.conversation import LenientBody
from ...frontend.options.options import Options, ResponseFormat
from ..generating import Body, given_as
from ..openai.bodies import Bookkeeping, VllmFields


class AgentBody(Body, VllmFields):
    """The base of the Responses and Messages bodies. They have one answer."""

    n: Literal[1] | None = None
    prompt_logprobs: None = Field(None, description="For these, use chat completions.")
    add_generation_prompt: Literal[True] | None = None
    response_format: ResponseFormat | None = None
    reasoning_effort: str | None = Field(None, description="`none` turns thinking off.")
    enable_thinking: bool | None = Field(None, description="This overrides `reasoning_effort`.")
    thinking_token_budget: TokenBudget | None = Field(
        None, description="The most tokens to spend on reasoning."
    )
    include_reasoning: bool | None = Field(
        None, description="If false, the reply leaves out the reasoning. The model still reasons."
    )
    mm_processor_kwargs: ProcessorOptions | None = None
    user: Bookkeeping = None
    service_tier: Bookkeeping = None
    stream_options: Bookkeeping = None
    prompt_cache_key: Bookkeeping = None

    def options_with(self, **translated: Any) -> Options:
        """Return the front end's options. `translated` holds those that this API renames."""
        given = {name: value for name, value in translated.items() if value is not None}
        return given_as(Options, self, **given | self.constraint())


def check_no_compaction(prompt_tokens: int, thresholds: Iterable[int]) -> None:
    """Refuse a prompt that is long enough for the request to want it summarised."""
    for threshold in thresholds:
        if prompt_tokens >= threshold:
            raise InvalidRequest(
                f"context_management asks for compaction at {threshold} tokens, and the prompt has "
                f"{prompt_tokens}, but this server writes no summaries. Leave compaction out, or "
                "shorten the history.",
                "context_management",
            )


class Other(LenientBody):
    """An item, block or tool of a type that this server does not read."""

    type: str


def _by_type(union: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
    """Build a schema that picks the union's member by the value's `type`, or else `Other`."""
    shapes = {shape.__name__: shape for shape in get_args(union)}
    names: dict[str | None, str] = {}
    for name, shape in shapes.items():
        field = shape.model_fields["type"]
        names |= dict.fromkeys(get_args(field.annotation), name)
        if not field.is_required():
            names[None] = name

    def choose(value: Any) -> str:
        kind = value.get("type") if isinstance(value, dict) else getattr(value, "type", None)
        return names.get(kind if isinstance(kind, str) else None, Other.__name__)

    members = {name: handler.generate_schema(shape) for name, shape in shapes.items()}
    return core_schema.tagged_union_schema(members, choose)


def _any_of(schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
    # `Other` overlaps the rest, so `oneOf` would be wrong.
    return {"anyOf": handler(schema)["oneOf"]}


# An annotation for a union that includes `Other`. A value's `type` picks one member, so a
# validation error describes only that member.
BY_TYPE = GetPydanticSchema(_by_type, _any_of)


@contextmanager
def renamed(names: Mapping[str, str]) -> Iterator[None]:
    """Reword errors to name the client's fields, where the front end names a chat's.

    `names` maps each chat completion field to the client's name for it.
    """
    try:
        yield
    except InvalidRequest as error:
        if ours := next((name for name in names if _is_within(error.param, name)), None):
            error.message = error.message.replace(ours, names[ours], 1)
            error.param = names[ours]
        raise


def _is_within(param: str | None, field: str) -> bool:
    return f"{param}.".startswith((f"{field}.", f"{field}["))

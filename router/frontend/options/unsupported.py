"""Marks the fields of vLLM's requests that are not supported, each with its reason."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, GetCoreSchemaHandler, ValidationInfo
from pydantic_core import core_schema


@dataclass(frozen=True)
class Unsupported:
    """Annotates a field that is refused, unless its value asks for nothing.

    Clients often send every field with its default. Null, false, zero and empty values are
    therefore accepted, and so is `default`.
    """

    reason: str
    default: object = None

    def __get_pydantic_core_schema__(
        self, source: Any, handler: GetCoreSchemaHandler
    ) -> core_schema.CoreSchema:
        return core_schema.with_info_after_validator_function(self._check, handler(source))

    def _check(self, value: Any, info: ValidationInfo) -> None:
        if value and value != self.default:
            raise ValueError(f"{info.field_name} is not supported: {self.reason}.")


def unsupported_fields(shape: type[BaseModel]) -> dict[str, str]:
    """Returns the reason for each of the shape's unsupported fields."""
    return {
        name: mark.reason
        for name, field in shape.model_fields.items()
        for mark in field.metadata
        if isinstance(mark, Unsupported)
    }


# The reasons that several requests share.
NO_PLUGINS = Unsupported("plugins are not run")
NO_WATERMARK = Unsupported("answers carry no watermark")
NO_ROUTED_EXPERTS = Unsupported("the chosen experts are not reported")
NO_IMAGE_OPTIONS = Unsupported("an encoder takes no images")

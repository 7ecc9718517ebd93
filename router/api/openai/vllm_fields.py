"""The request fields that vLLM adds to OpenAI's, in today's form and in the older `guided_*`."""

from typing import Annotated, Any

from pydantic import Field

from ....configs.api import Many
from ....workers.protocol.errors import InvalidRequest
from ...frontend.options import JsonText, StructuredOutputs, TextOptions

Bookkeeping = Annotated[Any, Field(description="Accepted, with no effect.")]

_GUIDED = ("json", "regex", "choice", "grammar")


class VllmFields(TextOptions):
    structured_outputs: StructuredOutputs | None = None
    guided_json: JsonText | None = None
    guided_regex: str | None = None
    guided_choice: Many[str] | None = Field(None, min_length=1)
    guided_grammar: str | None = None
    guided_decoding_backend: Bookkeeping = None
    spaces_between_special_tokens: Bookkeeping = None

    def constraint(self) -> dict[str, Any]:
        """As fields of the front end's options."""
        given = {
            f"guided_{form}": StructuredOutputs.model_validate({form: value})
            for form in _GUIDED
            if (value := getattr(self, f"guided_{form}")) is not None
        }
        if self.structured_outputs:
            given["structured_outputs"] = self.structured_outputs
        if len(given) > 1:
            first, second, *_ = given
            raise InvalidRequest(f"{first} and {second} are both set; give only one.", second)
        return next(iter(given.values())).as_options() if given else {}

"""What rides on a span besides its tokens: a LoRA adapter, and images."""

from collections.abc import Sequence
from typing import NamedTuple, Self, cast

from torch import Tensor

from ...configs.engine import LoraSettings
from ..engine.step import Span
from ..models.decoder import Decoder
from ..models.lora import AdapterWeights
from ..protocol.errors import InvalidRequest
from ..protocol.requests import Request
from .adapters import Adapters


class Riders(NamedTuple):
    adapter: AdapterWeights | None


class Extras:
    def __init__(self, adapters: Adapters | None = None) -> None:
        self.adapters = adapters

    @classmethod
    def load(cls, decoder: Decoder, lora: LoraSettings) -> Self:
        return cls(Adapters(decoder, lora) if lora.enabled else None)

    def prepare(self, request: Request) -> Riders | None:
        """Runs off the engine thread. The result is the `extras` of the request's spans."""
        if request.media:
            raise InvalidRequest("This model takes no images.", "messages")
        if not request.adapter:
            return None
        if not self.adapters:
            raise InvalidRequest("This model serves no LoRA adapters.", "model")
        return Riders(self.adapters.load(request.adapter))

    def resident_adapters(self) -> frozenset[bytes]:
        return self.adapters.resident if self.adapters else frozenset()

    def adapter_slots(self, spans: Sequence[Span]) -> list[int] | None:
        """Make the spans' adapters resident. Return each span's slot, or None if none has one."""
        if not self.adapters:
            return None
        riders = cast(list[Riders | None], [span.extras for span in spans])
        return self.adapters.slots([each.adapter if each else None for each in riders])

    def overwrite_embeddings(self, spans: Sequence[Span], starts: list[int], out: Tensor) -> None:
        """Put image features in the rows of `out` that stand for them."""

"""What rides on a span besides its tokens: a LoRA adapter, and images."""

from collections.abc import Sequence

from torch import Tensor

from ..engine.step import Span
from ..protocol.errors import InvalidRequest
from ..protocol.requests import Request


class Extras:
    def prepare(self, request: Request) -> object:
        """Runs off the engine thread. The result is the `extras` of the request's spans."""
        if request.adapter:
            raise InvalidRequest("This model serves no LoRA adapters.", "model")
        if request.media:
            raise InvalidRequest("This model takes no images.", "messages")
        return None

    def resident_adapters(self) -> frozenset[bytes]:
        return frozenset()

    def adapter_slots(self, spans: Sequence[Span]) -> list[int] | None:
        """Make the spans' adapters resident. Return each span's slot, or None if none has one."""
        return None

    def overwrite_embeddings(self, spans: Sequence[Span], starts: list[int], out: Tensor) -> None:
        """Put image features in the rows of `out` that stand for them."""

"""What rides on a span besides its tokens: a LoRA adapter, and images."""

from collections.abc import Sequence
from typing import NamedTuple, Self, cast

from torch import Tensor

from ...configs.engine import EngineSettings
from ..engine.step import Span
from ..models.checkpoint import Checkpoint
from ..models.decoder import Decoder
from ..models.lora import AdapterWeights
from ..protocol.errors import InvalidRequest
from ..protocol.requests import Request
from .adapters import Adapters
from .images import ImageEncoder, RequestImages


class Riders(NamedTuple):
    adapter: AdapterWeights | None
    features: RequestImages | None


class Extras:
    def __init__(self, adapters: Adapters | None = None, images: ImageEncoder | None = None):
        self.adapters, self.images = adapters, images

    @classmethod
    def load(cls, checkpoint: Checkpoint, decoder: Decoder, settings: EngineSettings) -> Self:
        adapters = Adapters(decoder, settings.lora) if settings.lora.enabled else None
        if checkpoint.config.model_type != "idefics3" or not settings.images.max_count:
            return cls(adapters)
        from ..models.vision import VisionTower  # its imports take seconds

        tower = VisionTower(checkpoint, decoder.kernels)
        return cls(adapters, ImageEncoder(tower, settings.images.feature_cache_mb << 20))

    def prepare(self, request: Request) -> Riders | None:
        """Runs off the engine thread. The result is the `extras` of the request's spans."""
        adapter = features = None
        if request.adapter:
            if not self.adapters:
                raise InvalidRequest("This model serves no LoRA adapters.", "model")
            adapter = self.adapters.load(request.adapter)
        if request.media:
            if not self.images:
                raise InvalidRequest("This model takes no images.", "messages")
            features = RequestImages(self.images, request)
        return Riders(adapter, features) if adapter or features else None

    def resident_adapters(self) -> frozenset[bytes]:
        return self.adapters.resident if self.adapters else frozenset()

    def adapter_slots(self, spans: Sequence[Span]) -> list[int] | None:
        """Make the spans' adapters resident. Return each span's slot, or None if none has one."""
        if not self.adapters:
            return None
        return self.adapters.slots([each.adapter if each else None for each in _riders(spans)])

    def overwrite_embeddings(self, spans: Sequence[Span], starts: list[int], out: Tensor) -> None:
        """Put image features in the rows of `out` that stand for them."""
        for at, riders in enumerate(_riders(spans) if self.images else ()):
            if riders and riders.features:
                riders.features.overwrite(spans[at].start, out[starts[at] : starts[at + 1]])


def _riders(spans: Sequence[Span]) -> list[Riders | None]:
    return cast(list[Riders | None], [span.extras for span in spans])

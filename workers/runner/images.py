"""Image features: computed when a cache hit does not cover them, and held until they are fed."""

from collections import OrderedDict
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from ...configs.engine import EngineSettings
from ...kernels.interface import Kernels
from ..common.protocol.errors import InvalidRequest
from ..common.protocol.requests import Media, Request
from ..engine.step import ImageKey, ImageRows
from ..models.checkpoint import Checkpoint

if TYPE_CHECKING:
    from ..models.vision.idefics3 import VisionTower

_RESIZING_POLL_S = 0.005


@dataclass(slots=True)
class _Image:
    number: int  # in its request, from 1
    media: Media
    positions: np.ndarray  # of the tokens that its features replace
    key: ImageKey
    features: Tensor | None = None


class HeldFeatures:
    def __init__(self) -> None:
        self.held: WeakValueDictionary[ImageKey, Tensor] = WeakValueDictionary()  # by anyone

    def clear_cache(self) -> None:
        """Forget the features that no request holds. Only an `ImageEncoder` keeps any."""

    def overwrite(self, rows: ImageRows, embeddings: Tensor) -> None:
        """Put features that a request still holds among the embeddings of a span's tokens."""
        features = self.held[rows.image][rows.first : rows.first + len(rows.offsets)]
        embeddings[torch.tensor(rows.offsets)] = features.to(embeddings.device)


class ImageEncoder(HeldFeatures):
    """Remembers its latest results, for a question whose cache hit ends inside an image."""

    def __init__(self, tower: "VisionTower", cache_bytes: int) -> None:
        super().__init__()
        self.tower = tower
        self._recent: OrderedDict[ImageKey, Tensor] = OrderedDict()
        self._spare_bytes = cache_bytes
        self._resizer = ThreadPoolExecutor(1, "images")

    def clear_cache(self) -> None:
        self._spare_bytes += sum(features.nbytes for features in self._recent.values())
        self._recent.clear()

    def recall(self, key: ImageKey) -> Tensor | None:
        if key in self._recent:
            self._recent.move_to_end(key)
        return self.held.get(key)

    def encode(self, images: list[_Image]) -> Iterator[None]:
        """Pauses often. Each tile is computed alone, so nothing else can change its features."""
        for image in images:
            image.features = self.recall(image.key)
            if image.features is None:
                parts = []
                for tile in (yield from self._tiles(image)):
                    parts.append((yield from self.tower.encode(tile)))
                image.features = self.held.setdefault(image.key, torch.cat(parts))
                self._remember(image.key, image.features)

    def _tiles(self, image: _Image) -> Generator[None, None, np.ndarray]:
        rows, tower = len(image.positions), self.tower
        resizing = self._resizer.submit(tower.tiles, image.media.data, rows > tower.tile_tokens)
        try:
            while not wait([resizing], _RESIZING_POLL_S).done:
                yield
        finally:
            resizing.cancel()
        if error := resizing.exception():  # a decoder fails on a damaged file in any way it likes
            raise InvalidRequest(f"Image {image.number} cannot be decoded: {error}.", "messages")
        if (needed := len(resizing.result()) * tower.tile_tokens) != rows:
            raise InvalidRequest(
                f"Image {image.number} needs {needed} image tokens, but the prompt has {rows}.",
                "messages",
            )
        return resizing.result()

    def _remember(self, key: ImageKey, features: Tensor) -> None:
        if key not in self._recent:
            self._recent[key] = features
            self._spare_bytes -= features.nbytes
        while self._spare_bytes < 0:
            self._spare_bytes += self._recent.popitem(last=False)[1].nbytes


class RequestImages:
    """The `ImageFeatures` of one request. Any thread may make them; the engine's uses them."""

    def __init__(self, encoder: ImageEncoder, request: Request) -> None:
        self._encoder, self._images = encoder, []
        prompt = np.asarray(request.prompt)
        for number, media in enumerate(request.media, 1):
            end = media.offset + media.length
            places = np.flatnonzero(prompt[media.offset : end] == encoder.tower.token_id)
            # The last token may be fed by several forks, after the first has let the features go.
            if not len(places) or end >= len(prompt):
                raise InvalidRequest(f"Image {number} has no place in the prompt.", "messages")
            key = ImageKey(request.salt, media.digest, len(places))
            self._images.append(_Image(number, media, places + media.offset, key))
        self._missing: list[_Image] = []
        self._work: Iterator[None] | None = None

    def ready(self, cached_tokens: int) -> bool:
        self._missing = [
            image
            for image in self._images
            if image.features is None and image.positions[-1] >= cached_tokens
        ]
        recalled = [self._encoder.recall(image.key) for image in self._missing]
        if any(features is None for features in recalled):
            return False
        for image, features in zip(self._missing, recalled, strict=True):
            image.features = features
        self._missing, self._work = [], None
        return True

    def encode(self) -> bool:
        self._work = self._work or self._encoder.encode(self._missing)
        for _ in self._work:
            return True
        self._work = None
        return False

    def rows(self, start: int, end: int) -> tuple[ImageRows, ...]:
        found = []
        for image in self._images:
            if image.features is not None:
                first, last = image.positions.searchsorted((start, end)).tolist()
                if first < last:
                    offsets = image.positions[first:last] - start
                    found.append(ImageRows(image.key, first, offsets.tolist()))
                elif first == len(image.positions):
                    image.features = None
        return tuple(found)


def load_image_encoder(
    checkpoint: Checkpoint, kernels: Kernels, settings: EngineSettings
) -> ImageEncoder | None:
    if checkpoint.config.model_type != "idefics3" or not settings.images.max_count:
        return None
    from ..models.vision.idefics3 import VisionTower  # its imports take seconds

    return ImageEncoder(VisionTower(checkpoint, kernels), settings.images.feature_cache_mb << 20)

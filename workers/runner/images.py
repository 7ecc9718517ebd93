"""Encodes the images that a prefix cache hit does not cover, and holds them until they are fed."""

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
    """The image features that are in use. A rank without the vision tower has only this."""

    def __init__(self) -> None:
        self.held: WeakValueDictionary[ImageKey, Tensor] = WeakValueDictionary()

    def clear_cache(self) -> None:
        """Forget the features that no request holds. Only an `ImageEncoder` keeps any."""

    def overwrite(self, rows: ImageRows, embeddings: Tensor) -> None:
        """Replace the embeddings of a chunk's image tokens with features that a request holds."""
        features = self.held[rows.image][rows.first : rows.first + len(rows.offsets)]
        embeddings[torch.tensor(rows.offsets)] = features.to(embeddings.device)


class ImageEncoder(HeldFeatures):
    """Runs the vision tower. It caches recent features, for hits that end inside an image."""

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
        """Return an image's features, if they are cached or some request holds them."""
        if key in self._recent:
            self._recent.move_to_end(key)
        return self.held.get(key)

    def encode(self, images: list[_Image]) -> Iterator[None]:
        """Set the images' features, yielding often so that the engine can run steps in between.

        Tiles are never batched, so no other request can change an image's features.
        """
        for image in images:
            image.features = self.recall(image.key)
            if image.features is None:
                parts = []
                for tile in (yield from self._tiles(image)):
                    parts.append((yield from self.tower.encode(tile)))
                image.features = self.held.setdefault(image.key, torch.cat(parts))
                self._remember(image.key, image.features)

    def _tiles(self, image: _Image) -> Generator[None, None, np.ndarray]:
        """Decode and resize an image on another thread, yielding until its tiles are ready."""
        rows = len(image.positions)
        tower = self.tower
        resizing = self._resizer.submit(tower.tiles, image.media.data, rows > tower.tile_tokens)
        try:
            while not wait([resizing], _RESIZING_POLL_S).done:
                yield
        finally:
            resizing.cancel()
        if error := resizing.exception():  # a damaged file can raise any kind of exception
            raise InvalidRequest(f"Image {image.number} cannot be decoded: {error}.", "messages")
        needed = len(resizing.result()) * tower.tile_tokens
        if needed != rows:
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
    """The `ImageFeatures` of one request. Any thread may create it for the engine's to use."""

    def __init__(self, encoder: ImageEncoder, request: Request) -> None:
        self._encoder = encoder
        self._images: list[_Image] = []
        prompt = np.asarray(request.prompt)
        for number, media in enumerate(request.media, 1):
            end = media.offset + media.length
            offsets = np.flatnonzero(prompt[media.offset : end] == encoder.tower.token_id)
            # An image may not include the prompt's last token: several samples may feed that token,
            # and the first of them releases the features.
            if not len(offsets) or end >= len(prompt):
                raise InvalidRequest(f"Image {number} has no place in the prompt.", "messages")
            key = ImageKey(request.salt, media.digest, len(offsets))
            self._images.append(_Image(number, media, offsets + media.offset, key))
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
        self._missing = []
        self._work = None
        return True

    def encode(self) -> bool:
        self._work = self._work or self._encoder.encode(self._missing)
        for _ in self._work:  # runs until the next pause
            return True
        self._work = None
        return False

    def rows(self, start: int, end: int) -> tuple[ImageRows, ...]:
        image_rows = []
        for image in self._images:
            if image.features is not None:
                first, last = image.positions.searchsorted((start, end)).tolist()
                if first < last:
                    offsets = image.positions[first:last] - start
                    image_rows.append(ImageRows(image.key, first, offsets.tolist()))
                elif first == len(image.positions):
                    image.features = None
        return tuple(image_rows)


def load_image_encoder(
    checkpoint: Checkpoint, kernels: Kernels, settings: EngineSettings
) -> ImageEncoder | None:
    """Load the vision tower, unless the model has none or images are turned off."""
    if checkpoint.config.model_type != "idefics3" or not settings.images.max_count:
        return None
    from ..models.vision.idefics3 import VisionTower  # its imports take seconds

    return ImageEncoder(VisionTower(checkpoint, kernels), settings.images.feature_cache_mb << 20)

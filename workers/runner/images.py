"""Encodes the images that a prefix cache hit does not cover, and holds them until they are fed."""

from collections import OrderedDict
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary, ref

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from ...configs.engine import EngineSettings
from ...kernels.interface import Kernels
from ..common.protocol.errors import InvalidRequest
from ..common.protocol.requests import Media, Request
from ..engine.step import ImageKey, ImageRows
from ..models.checkpoint import Checkpoint, VisionFiles
from ..models.spec import ModelSpec
from ..models.vision.pausing import in_pieces

if TYPE_CHECKING:
    from ..models.vision.tower import Tower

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


class ImageEncoder(HeldFeatures):
    """Runs the vision tower. It caches recent features, for hits that end inside an image."""

    def __init__(self, tower: "Tower", cache_bytes: int) -> None:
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
                    parts.append((yield from in_pieces(partial(self._features, tile))))
                image.features = self.held.setdefault(image.key, torch.cat(parts))
                self._remember(image.key, image.features)

    def _features(self, tile: np.ndarray) -> Tensor:
        return self.tower(tile).cpu()

    def _tiles(self, image: _Image) -> Generator[None, None, Sequence[np.ndarray]]:
        """Decode and resize an image on another thread, yielding until its tiles are ready."""
        rows = len(image.positions)
        tower = self.tower
        resizing = self._resizer.submit(tower.tiles, image.media)
        try:
            while not wait([resizing], _RESIZING_POLL_S).done:
                yield
        finally:
            resizing.cancel()
        if error := resizing.exception():  # a damaged file can raise any kind of exception
            raise InvalidRequest(f"Image {image.number} cannot be decoded: {error}.", "messages")
        needed = sum(map(tower.tile_tokens, resizing.result()))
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

    def __init__(
        self, current_encoder: Callable[[], ImageEncoder], request: Request, step_tokens: int
    ) -> None:
        """`current_encoder` gives another encoder after the model's weights have been replaced."""
        self._current_encoder = current_encoder
        encoder = current_encoder()
        self._last_encoder = ref(encoder)
        self._images: list[_Image] = []
        prompt = np.asarray(request.prompt)
        for number, media in enumerate(request.media, 1):
            end = media.offset + media.length
            offsets = np.flatnonzero(prompt[media.offset : end] == encoder.tower.token_id)
            # An image may not include the prompt's last token: several samples may feed that token,
            # and the first of them releases the features.
            if not len(offsets) or end >= len(prompt):
                raise InvalidRequest(f"Image {number} has no place in the prompt.", "messages")
            if media.two_way and media.length > step_tokens:
                raise InvalidRequest(
                    f"Image {number} has {media.length} tokens, which this model must read in one "
                    f"step, but the server's max_step_tokens is {step_tokens}.",
                    "messages",
                )
            key = ImageKey(request.salt, media.digest, len(offsets), media.grid)
            self._images.append(_Image(number, media, offsets + media.offset, key))
        self._missing: list[_Image] = []
        self._work: Iterator[None] | None = None

    def ready(self, cached_tokens: int) -> bool:
        encoder = self._current_encoder()
        if self._last_encoder() is not encoder:  # a waiting request starts on the new weights
            self._last_encoder = ref(encoder)
            self._work = None
            for image in self._images:
                image.features = None
        self._missing = [
            image
            for image in self._images
            if image.features is None and image.positions[-1] >= cached_tokens
        ]
        recalled = [encoder.recall(image.key) for image in self._missing]
        if any(features is None for features in recalled):
            return False
        for image, features in zip(self._missing, recalled, strict=True):
            image.features = features
        self._missing = []
        self._work = None
        return True

    def encode(self) -> bool:
        self._work = self._work or self._current_encoder().encode(self._missing)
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
                    image_rows.append(ImageRows(self._held_key(image), first, offsets.tolist()))
                elif first == len(image.positions):
                    image.features = None
        return tuple(image_rows)

    def _held_key(self, image: _Image) -> ImageKey:
        """Return the key under which the present encoder holds the image's features.

        A running request keeps those of earlier weights, under a key that no other will ask for.
        """
        encoder = self._current_encoder()
        if self._last_encoder() is encoder or image.features is None:
            return image.key
        key = replace(image.key, digest=b"kept by %d" % id(image.features))
        encoder.held[key] = image.features
        return key


def with_images(checkpoint: Checkpoint, model: ModelSpec, settings: EngineSettings) -> ModelSpec:
    """Check the vision tower's tensors, and return the decoder as its images need it."""
    is_native = type(model) is ModelSpec  # one that runs through transformers takes only text
    if not (is_native and _serves_images(checkpoint, settings)):
        return model
    from ..models.vision import loading  # its imports take seconds

    return loading.with_images(checkpoint, model)


def load_image_encoder(
    checkpoint: Checkpoint, kernels: Kernels, settings: EngineSettings
) -> ImageEncoder | None:
    """Load the vision tower, unless the model has none or images are turned off."""
    if not _serves_images(checkpoint, settings):
        return None
    from ..models.vision.loading import load_tower

    tower = load_tower(checkpoint, kernels)
    return None if tower is None else ImageEncoder(tower, settings.images.feature_cache_mb << 20)


def _serves_images(checkpoint: Checkpoint, settings: EngineSettings) -> bool:
    return settings.images.max_count > 0 and isinstance(checkpoint.vision, VisionFiles)

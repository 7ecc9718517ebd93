"""The interface of a vision tower, which wraps transformers' modules and image processor."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from ...common.protocol.requests import Media
from ..checkpoint import VisionFiles
from ..spec import ImageUse, ModelSpec
from .pixels import resized_rgb


class Tower(nn.Module, ABC):
    """Turns an image's file into a row of features for each of its image tokens.

    A family builds its modules from the config alone, and `loading.py` gives them their weights and
    kernels.
    """

    PROCESSOR: ClassVar[Any]  # transformers' Pillow processor
    # What checkpoints call the child modules `vision` and `projector`. The defaults are LLaVA's.
    VISION_NAMES: ClassVar[Sequence[str]] = (
        "vision_tower.vision_model",
        "model.vision_tower.vision_model",
        "vision_tower",
        "model.vision_tower",
    )
    PROJECTOR_NAMES: ClassVar[Sequence[str]] = (
        "multi_modal_projector",
        "model.multi_modal_projector",
    )

    def __init__(self, files: VisionFiles) -> None:
        super().__init__()
        self.config = deepcopy(files.config)
        self.token_id: int = self.config.image_token_id
        self.processor = self.PROCESSOR.from_dict(deepcopy(files.processor))
        self.device = torch.device("cpu")
        self.dtype = torch.float32

    def image_use(self, model: ModelSpec) -> ImageUse:
        """Return what the decoder `model` must do with an image's tokens."""
        return ImageUse()

    @abstractmethod
    def tiles(self, media: Media) -> Sequence[np.ndarray]:
        """Decode and resize an image into uint8 `[3, height, width]` tiles, on any thread.

        Most families make one tile. Tiles stay bytes while they wait, a quarter the size of floats.
        """

    @abstractmethod
    def tile_tokens(self, tile: np.ndarray) -> int:
        """Return how many rows of features a tile gives."""

    @abstractmethod
    def forward(self, tile: np.ndarray) -> Tensor:
        """Return a tile's features, `[tokens, hidden size * (1 + deepstack layers)]`."""

    def resized(self, media: Media, height: int, width: int) -> np.ndarray:
        """Return the whole image at that size, as a tile."""
        image = resized_rgb(media.data, (width, height), self.processor.resample)
        return np.asarray(image).transpose(2, 0, 1)

    def on_device(self, pixels: np.ndarray) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(pixels)).to(self.device, self.dtype)


class GridTower(Tower):
    """A tower that takes a whole image at the size of `Media.grid`, with a token for each cell."""

    token_edge: int  # the pixels along a cell's edge

    def tiles(self, media: Media) -> Sequence[np.ndarray]:
        rows, columns = media.grid
        return [self.resized(media, rows * self.token_edge, columns * self.token_edge)]

    def tile_tokens(self, tile: np.ndarray) -> int:
        return tile[0].size // self.token_edge**2


def pixel_values(processor: Any, tile: np.ndarray) -> np.ndarray:
    """Rescale and normalize a tile, which are a processor's steps after resizing."""
    if processor.do_rescale:
        tile = processor.rescale(tile, processor.rescale_factor)
    if processor.do_normalize:
        tile = processor.normalize(tile, processor.image_mean, processor.image_std)
    return tile


def feature_layers(
    states: Tensor, layers: Iterable[Callable[[Tensor], Tensor]], wanted: int | Sequence[int]
) -> Tensor:
    """Run `layers`, and return the states that a config's `vision_feature_layer` names.

    Index 0 is the input. Several states are joined side by side, and no later layer runs.
    """
    layers = list(layers)
    indices = [
        each % (len(layers) + 1) for each in ([wanted] if isinstance(wanted, int) else wanted)
    ]
    kept = {0: states}
    for index, layer in enumerate(layers[: max(indices)], 1):
        states = layer(states)
        if index in indices:
            kept[index] = states
    return torch.cat([kept[index] for index in indices], dim=-1)

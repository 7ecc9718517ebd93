"""Idefics3 and SmolVLM, which cut an image into square tiles and add one tile of the whole."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.models.idefics3.image_processing_pil_idefics3 import (
    Idefics3ImageProcessorPil,
    get_resize_output_image_size,
)
from transformers.models.idefics3.modeling_idefics3 import (
    Idefics3Connector,
    Idefics3VisionTransformer,
)

from ....common.images import read_header
from ....common.protocol.requests import Media
from ...checkpoint import VisionFiles
from ..pixels import resized_rgb
from ..tower import Tower, pixel_values


class FamilyTower(Tower):
    PROCESSOR = Idefics3ImageProcessorPil
    VISION_NAMES = ("model.vision_model",)
    PROJECTOR_NAMES = ("model.connector",)

    def __init__(self, files: VisionFiles) -> None:
        super().__init__(files)
        self.vision = Idefics3VisionTransformer(self.config.vision_config)
        self.projector = Idefics3Connector(self.config)

    def tiles(self, media: Media) -> list[np.ndarray]:
        vision = self.config.vision_config
        one_tile = (vision.image_size // vision.patch_size // self.config.scale_factor) ** 2
        return list(tiles_of(self.processor, media.data, split=media.length > one_tile))

    def tile_tokens(self, tile: np.ndarray) -> int:
        edge = self.config.vision_config.patch_size * self.config.scale_factor
        return (tile.shape[1] // edge) ** 2

    def forward(self, tile: np.ndarray) -> Tensor:
        pixels = self.on_device(pixel_values(self.processor, tile))
        grid = [edge // self.config.vision_config.patch_size for edge in tile.shape[1:]]
        unpadded = torch.ones(1, *grid, dtype=torch.bool, device=self.device)
        states = self.vision.embeddings(pixels[None], unpadded)  # [1, patches, tower's hidden size]
        for layer in self.vision.encoder.layers:
            states = layer(states, None)
        return self.projector(self.vision.post_layernorm(states))[0]


def tiles_of(processor: Any, data: bytes, split: bool) -> np.ndarray:
    """Resize an image and cut it into tiles, as uint8 `[tiles, 3, edge, edge]`."""
    width, height, _ = read_header(data)
    if processor.do_resize:
        shape_only = np.empty((0, height, width))
        height, width = get_resize_output_image_size(shape_only, processor.size.longest_edge)
    image = resized_rgb(data, (width, height), processor.resample)
    steps_off = dict.fromkeys(("do_resize", "do_rescale", "do_normalize", "do_pad"), False)
    batch = processor([[image]], do_image_splitting=split, **steps_off)
    return np.stack(batch["pixel_values"][0])

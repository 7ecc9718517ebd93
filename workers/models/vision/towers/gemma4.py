"""Gemma 4, which scales an image to a budget of tokens and keeps its shape."""

import numpy as np
import torch
from torch import Tensor, nn
from transformers.models.gemma4.image_processing_pil_gemma4 import (
    Gemma4ImageProcessorPil,
    convert_image_to_patches,
)
from transformers.models.gemma4.modeling_gemma4 import Gemma4MultimodalEmbedder, Gemma4VisionModel

from ...checkpoint import VisionFiles
from ...spec import ImageUse, ModelSpec
from ..tower import GridTower, pixel_values


class FamilyTower(GridTower):
    PROCESSOR = Gemma4ImageProcessorPil
    VISION_NAMES = ("model.vision_tower",)
    PROJECTOR_NAMES = ("model.embed_vision",)

    def __init__(self, files: VisionFiles) -> None:
        super().__init__(files)
        vision = self.config.vision_config
        self.vision, self.projector = self._build()
        self.token_edge = vision.patch_size * vision.pooling_kernel_size

    def _build(self) -> tuple[nn.Module, nn.Module]:
        """Return the modules that become `vision` and `projector`."""
        vision = self.config.vision_config
        return Gemma4VisionModel(vision), Gemma4MultimodalEmbedder(vision, self.config.text_config)

    def image_use(self, model: ModelSpec) -> ImageUse:
        """The larger sizes let an image's tokens see each other, but only in sliding layers."""
        text = self.config.text_config
        windows = (text.sliding_window,) if text.use_bidirectional_attention == "vision" else ()
        return ImageUse(two_way_windows=windows, pad_token_id=text.pad_token_id)

    def forward(self, tile: np.ndarray) -> Tensor:
        patch_size = self.config.vision_config.patch_size
        patches = convert_image_to_patches(pixel_values(self.processor, tile), patch_size)
        # The tower shifts its pixels in float32 before it rounds them to its own type.
        pixels = torch.from_numpy(np.ascontiguousarray(patches)).to(self.device, torch.float32)
        positions = grid_positions(len(patches), tile.shape[2] // patch_size).to(self.device)
        output = self.vision(pixels[None], positions[None], return_dict=True)
        return self.projector(output.last_hidden_state)


def grid_positions(count: int, columns: int) -> Tensor:
    """Return the column and the row of each of an image's patches, which lie row by row."""
    indices = torch.arange(count)
    return torch.stack([indices % columns, indices // columns], dim=1)

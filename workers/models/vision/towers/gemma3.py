"""Gemma 3, which squeezes an image into one square. Its tokens see each other in every layer."""

import numpy as np
from torch import Tensor
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector
from transformers.models.siglip.modeling_siglip import SiglipVisionModel

from ....common.protocol.requests import Media
from ...checkpoint import VisionFiles
from ...spec import ImageUse, ModelSpec
from ..tower import Tower, pixel_values


class FamilyTower(Tower):
    PROCESSOR = Gemma3ImageProcessorPil

    def __init__(self, files: VisionFiles) -> None:
        super().__init__(files)
        self.config.vision_config.vision_use_head = False
        self.vision = SiglipVisionModel(self.config.vision_config)
        self.projector = Gemma3MultiModalProjector(self.config)

    def image_use(self, model: ModelSpec) -> ImageUse:
        windows = dict.fromkeys(cache.window for cache in model.caches.values())
        return ImageUse(two_way_windows=tuple(windows))

    def tiles(self, media: Media) -> list[np.ndarray]:
        edge = self.config.vision_config.image_size
        return [self.resized(media, edge, edge)]

    def tile_tokens(self, tile: np.ndarray) -> int:
        return self.config.mm_tokens_per_image

    def forward(self, tile: np.ndarray) -> Tensor:
        pixels = self.on_device(pixel_values(self.processor, tile))
        return self.projector(self.vision(pixels[None], return_dict=True).last_hidden_state)[0]

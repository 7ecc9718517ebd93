"""Gemma 4 12B, which has no layers for images: each square of pixels is projected to one token."""

import numpy as np
from torch import Tensor, nn
from transformers.models.gemma4.image_processing_pil_gemma4 import convert_image_to_patches
from transformers.models.gemma4_unified.modeling_gemma4_unified import Gemma4UnifiedVisionEmbedder

from ..tower import pixel_values
from . import gemma4


class FamilyTower(gemma4.FamilyTower):
    """Its own processor needs torchvision, and sizes images as that of the other Gemma 4s does."""

    VISION_NAMES = ("model.vision_embedder",)

    def _build(self) -> tuple[nn.Module, nn.Module]:
        embedder = Gemma4UnifiedVisionEmbedder(self.config.vision_config, self.config.text_config)
        projector = embedder.multimodal_embedder  # which checkpoints store apart
        embedder.multimodal_embedder = nn.Identity()  # type: ignore[assignment]
        return embedder, projector

    def forward(self, tile: np.ndarray) -> Tensor:
        squares = convert_image_to_patches(pixel_values(self.processor, tile), self.token_edge)
        positions = gemma4.grid_positions(len(squares), tile.shape[2] // self.token_edge)
        output = self.vision(self.on_device(squares), positions.to(self.device), return_dict=True)
        return self.projector(output.last_hidden_state)

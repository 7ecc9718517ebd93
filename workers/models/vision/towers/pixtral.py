"""Mistral 3 and Pixtral, in which an image keeps its shape and each row ends in a text token."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.models.llava.modeling_llava import LlavaMultiModalProjector
from transformers.models.mistral3.modeling_mistral3 import Mistral3MultiModalProjector
from transformers.models.pixtral.image_processing_pil_pixtral import PixtralImageProcessorPil
from transformers.models.pixtral.modeling_pixtral import PixtralVisionModel

from ...checkpoint import VisionFiles
from ..tower import GridTower, feature_layers, pixel_values


class FamilyTower(GridTower):
    PROCESSOR = PixtralImageProcessorPil

    def __init__(self, files: VisionFiles) -> None:
        super().__init__(files)
        config = self.config
        self._merges = config.model_type == "mistral3"  # the first Pixtral is a `llava`
        self.vision = PixtralVisionModel(config.vision_config)
        projector: Any = Mistral3MultiModalProjector if self._merges else LlavaMultiModalProjector
        self.projector = projector(config)
        merge_size = config.spatial_merge_size if self._merges else 1
        self.token_edge = config.vision_config.patch_size * merge_size

    def forward(self, tile: np.ndarray) -> Tensor:
        # The model's own `forward` would build a mask of patches squared, which one image can skip.
        vision = self.vision
        patches = vision.patch_conv(self.on_device(pixel_values(self.processor, tile))[None])
        states = vision.ln_pre(patches.flatten(2).transpose(1, 2))
        edges = [torch.arange(edge, device=self.device) for edge in patches.shape[2:]]
        angles = vision.rotary_emb(states, torch.cartesian_prod(*edges))
        layers = [
            partial(layer, attention_mask=None, position_embeddings=angles)
            for layer in vision.transformer.layers
        ]
        states = feature_layers(states, layers, self.config.vision_feature_layer)[0]
        return self.projector(states, [tile.shape[1:]]) if self._merges else self.projector(states)

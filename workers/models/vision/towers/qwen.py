"""Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen3.5, dense or with experts.

An image keeps about its own size, and its tokens are placed by M-RoPE. Qwen3-VL adds deepstack.
"""

from importlib import import_module

import numpy as np
import torch
from torch import Tensor
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from ...checkpoint import ModelError, VisionFiles
from ...spec import ImageUse, ModelSpec
from ..decoder_parts import rotary_pairs
from ..tower import GridTower, pixel_values

# By model type: transformers' class, the default `mrope_section`, and whether the axes interleave.
_KINDS = {
    "qwen2_vl": ("Qwen2VisionTransformerPretrainedModel", (16, 24, 24), False),
    "qwen2_5_vl": ("Qwen2_5_VisionTransformerPretrainedModel", (16, 24, 24), False),
    "qwen3_vl": ("Qwen3VLVisionModel", (24, 20, 20), True),
    "qwen3_vl_moe": ("Qwen3VLMoeVisionModel", (24, 20, 20), True),
    "qwen3_5": ("Qwen3_5VisionModel", (11, 11, 10), True),
    "qwen3_5_moe": ("Qwen3_5MoeVisionModel", (11, 11, 10), True),
}


class FamilyTower(GridTower):
    PROCESSOR = Qwen2VLImageProcessorPil
    VISION_NAMES = ("model.visual", "visual", "model.language_model.visual")

    def __init__(self, files: VisionFiles) -> None:
        super().__init__(files)
        kind = self.config.model_type
        class_name, self._default_sections, self._interleaved = _KINDS[kind]
        module = import_module(f"transformers.models.{kind}.modeling_{kind}")
        vision = self.config.vision_config
        self.vision = getattr(module, class_name)(vision)
        self.token_edge = vision.patch_size * vision.spatial_merge_size

    def image_use(self, model: ModelSpec) -> ImageUse:
        parameters = self.config.text_config.rope_parameters
        sections = parameters.get("mrope_section", self._default_sections)
        pairs = rotary_pairs(model)
        if self._interleaved:
            axes = [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs)]
        else:
            axes = [axis % 3 for axis, size in enumerate(sections) for _ in range(size)]
        if len(axes) != pairs:
            raise ModelError(f"mrope_section is {sections}, but a head has {pairs} rotary pairs")
        deepstack_layers = len(getattr(self.vision, "deepstack_merger_list", ()))
        return ImageUse(rotary_axes=tuple(axes), deepstack_layers=deepstack_layers)

    def forward(self, tile: np.ndarray) -> Tensor:
        vision = self.config.vision_config
        patches, rows, columns = self.processor.patchify(
            pixel_values(self.processor, tile),
            vision.patch_size,
            vision.spatial_merge_size,
            vision.temporal_patch_size,
        )
        grid = torch.tensor([[1, rows, columns]], device=self.device)
        output = self.vision(self.on_device(patches), grid_thw=grid, return_dict=True)
        return torch.cat([output.pooler_output, *output.get("deepstack_features", ())], dim=1)

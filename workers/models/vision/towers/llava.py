"""LLaVA 1.5 and its like, which show one square of an image to CLIP or SigLIP."""

from functools import partial

import numpy as np
from torch import Tensor
from transformers import AutoModel
from transformers.image_transforms import get_resize_output_image_size
from transformers.models.clip.image_processing_pil_clip import CLIPImageProcessorPil
from transformers.models.llava.modeling_llava import LlavaMultiModalProjector

from ....common.images import read_header
from ....common.protocol.requests import Media
from ...checkpoint import VisionFiles
from ..tower import Tower, feature_layers, pixel_values


class FamilyTower(Tower):
    PROCESSOR = CLIPImageProcessorPil

    def __init__(self, files: VisionFiles) -> None:
        super().__init__(files)
        vision = self.config.vision_config
        self._is_clip = vision.model_type == "clip_vision_model"  # which has a class token
        self._crops = files.processor.get("do_center_crop", self._is_clip)
        self._first_row = int(self.config.vision_feature_select_strategy == "default")
        vision.vision_use_head = False
        self.vision = AutoModel.from_config(vision)
        del self.vision.post_layernorm  # the features are taken before it
        self.projector = LlavaMultiModalProjector(self.config)

    def tiles(self, media: Media) -> list[np.ndarray]:
        size = self.processor.size
        height, width = size.height, size.width
        if size.shortest_edge:
            width, height, _ = read_header(media.data)
            height, width = get_resize_output_image_size(
                np.empty((0, height, width)),
                size.shortest_edge,
                default_to_square=False,
                input_data_format="channels_first",
            )
        tile = self.resized(media, height, width)
        if self._crops:
            tile = self.processor.center_crop(tile, self.processor.crop_size).copy()
        return [tile]

    def tile_tokens(self, tile: np.ndarray) -> int:
        rows, columns = (edge // self.config.vision_config.patch_size for edge in tile.shape[1:])
        return rows * columns + self._is_clip - self._first_row

    def forward(self, tile: np.ndarray) -> Tensor:
        states = self.vision.embeddings(self.on_device(pixel_values(self.processor, tile))[None])
        if self._is_clip:
            states = self.vision.pre_layrnorm(states)
        layers = [partial(layer, attention_mask=None) for layer in self.vision.encoder.layers]
        states = feature_layers(states, layers, self.config.vision_feature_layer)
        return self.projector(states[0, self._first_row :])

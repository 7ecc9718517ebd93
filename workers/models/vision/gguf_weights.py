"""Reads a vision tower's tensors from an `mmproj` file, undoing the converter's changes."""

import re
from collections.abc import Sequence
from dataclasses import replace
from math import prod

import torch
from torch import Tensor

from ..checkpoint import GgufCheckpoint, ModelError, VisionFiles
from ..layers.base import Shapes
from ..loading.gguf.rows import read_rows
from .tower import Tower

_LAYER = re.compile(r"vision\.(?:\w+\.)?(?:layers|blocks)\.(\d+)\.(.*)")
# Each pattern matches a module's name in a `Tower`, and gives its name in the file.
_IN_LAYER = {
    r"layer_norm1|norm1|attention_norm|input_layernorm": "ln1",
    r"layer_norm2|norm2|ffn_norm|pre_feedforward_layernorm": "ln2",
    r"post_attention_layernorm": "attn_post_norm",
    r"post_feedforward_layernorm": "ffn_post_norm",
    r"attn\.qkv": "attn_qkv",
    r"\w+\.([qkv])_proj": r"attn_\1",
    r"\w+\.([qk])_norm": r"attn_\1_norm",
    r"\w+\.(out_|o_)?proj": "attn_out",
    r"\w+\.(gate|up|down)_proj": r"ffn_\1",
    r"mlp\.(linear_)?fc1": "ffn_up",
    r"mlp\.(linear_)?fc2": "ffn_down",
}
_OUTSIDE_LAYERS = {
    r"vision\.(.*patch_embedding|patch_embed\.proj|patch_conv|.*input_proj)": "v.patch_embd",
    r"vision\.patch_dense": "v.patch_embd",
    r"vision\.(.*position_embedding|pos_embed)": "v.position_embd",
    r"vision\.patch_ln(\d)": r"v.patch_norm.\1",
    r"vision\.pos_norm": "v.patch_norm.3",
    r"vision\.(ln_pre|pre_layrnorm)": "v.pre_ln",
    r"vision\.(post_layernorm|merger\.ln_q|merger\.norm)": "v.post_ln",
    r"vision\.merger\.linear_fc1": "mm.0",
    r"vision\.merger\.linear_fc2": "mm.2",
    r"(?:vision\.merger\.mlp\.|projector\.linear_)(\d)": r"mm.\1",
    r"projector\.modality_projection\.proj": "mm.model.fc",
    r"projector\.mm_soft_emb_norm": "mm.soft_emb_norm",
    r"projector\.embedding_projection": "mm.input_projection",
    r"projector\.norm": "mm.input_norm",
    r"projector\.patch_merger\.merging_layer": "mm.patch_merger",
    r"vision": "v",
}
_WHOLE_NAMES = {
    "vision.pos_embedding": "v.position_embd.weight",
    "vision.embeddings.class_embedding": "v.class_embd",
    "projector.mm_input_projection_weight": "mm.input_projection.weight",
    "vision.patch_embedder.position_embedding_table": "v.position_embd.weight",
}
_DEEPSTACK = re.compile(r"vision\.deepstack_merger_list\.(\d+)\.(?:linear_)?(.*)")


class GgufTowerWeights:
    def __init__(self, checkpoint: GgufCheckpoint, tower: Tower) -> None:
        assert checkpoint.projector
        self._file = checkpoint.projector
        assert isinstance(checkpoint.vision, VisionFiles)
        self._family = checkpoint.vision.family
        self._vision = tower.config.vision_config
        # Early converters gave a layer's first MLP matrix the name of its second.
        hidden_size = self._file.require("clip.vision.embedding_length")
        up = self._file.tensors.get("v.blk.0.ffn_up.weight")
        self._swaps_mlp = up is not None and up.shape[1] != hidden_size

    def has_tower(self) -> bool:
        return True

    def mismatch(self, names: Sequence[str]) -> tuple[list[str], list[str]]:
        read = {part for name in names for part in self._parts(name)}
        stored = self._file.tensors.keys()
        return list(read - stored), [name for name in stored - read if name.startswith("v.blk.")]

    def check_shapes(self, shapes: Shapes) -> None:
        for name, shape in shapes.items():
            parts = [self._file.tensors[part] for part in self._parts(name)]
            if sum(part.weights for part in parts) != prod(shape):
                raise ModelError(
                    f"{self._file.name}: {parts[0].name} has the shape {parts[0].shape}, but the "
                    f"file's keys imply {shape}"
                )

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        self.check_shapes({name: shape})
        parts = list(map(self._read, self._parts(name)))
        if name == "vision.patch_embed.proj.weight":  # a part for each frame
            return torch.stack(parts, dim=2)
        weight = torch.cat(parts)
        if name == "vision.patch_embedder.input_proj.weight":  # stored with its channels first
            weight = weight.permute(0, 2, 3, 1)
        elif name.startswith(("vision.patch_dense.weight", "vision.patch_ln1.")):  # likewise
            weight = weight.unflatten(-1, (3, -1)).mT
        elif name == "vision.pos_embedding":  # stored with its two axes first
            weight = weight.transpose(0, 1)
        elif name == "projector.mm_soft_emb_norm.weight":  # stored with the 1 that Gemma adds
            weight = weight - 1
        elif self._vision.model_type == "pixtral" and re.search(r"\.[qk]_proj\.", name):
            # Each head's rotary pairs are stored as neighbours, and not as two halves.
            weight = weight.unflatten(0, (self._vision.num_attention_heads, -1, 2)).transpose(1, 2)
        return weight.reshape(shape)

    def _read(self, name: str) -> Tensor:
        stored = self._file.tensors[name]
        as_matrix = replace(stored, shape=(prod(stored.shape[:-1]), stored.shape[-1]))
        return read_rows(as_matrix).dequantised().view(stored.shape)

    def _parts(self, name: str) -> list[str]:
        """Return the file's tensors that make up one of the tower's."""
        stored = self._stored_name(name)
        if name == "vision.patch_embed.proj.weight":
            return [stored, f"{stored}.1"]
        if "attn_qkv" in stored and stored not in self._file.tensors:
            return [stored.replace("qkv", part) for part in "qkv"]
        return [stored]

    def _stored_name(self, name: str) -> str:
        if name in _WHOLE_NAMES:
            return _WHOLE_NAMES[name]
        if match := _DEEPSTACK.fullmatch(name):
            return f"v.deepstack.{self._vision.deepstack_visual_indexes[int(match[1])]}.{match[2]}"
        module, _, part = name.replace(".linear.", ".").rpartition(".")
        if self._family == "llava":  # whose two linear layers are numbered around their activation
            module = module.replace("projector.linear_1", "mm.0")
        if not (match := _LAYER.fullmatch(module)):
            return f"{_renamed(module, _OUTSIDE_LAYERS)}.{part}"
        module = _renamed(match[2], _IN_LAYER)
        if self._swaps_mlp:
            module = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}.get(module, module)
        return f"v.blk.{match[1]}.{module}.{part}"


def _renamed(module: str, names: dict[str, str]) -> str:
    for pattern, stored in names.items():
        if match := re.fullmatch(pattern, module):
            return match.expand(stored)
    return module

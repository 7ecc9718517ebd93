"""Idefics3's and SmolVLM's image processor and vision tower, as transformers defines them."""

from collections.abc import Generator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.models.idefics3.image_processing_pil_idefics3 import (
    Idefics3ImageProcessorPil,
    get_resize_output_image_size,
)
from transformers.models.idefics3.modeling_idefics3 import (
    Idefics3Connector,
    Idefics3VisionTransformer,
)

from ....kernels.interface import Heads, Kernels
from ...common.images import read_header
from ..checkpoint import Checkpoint, ModelError
from ..loading.safetensors import SafetensorsFiles
from .pixels import resized_rgb

_ATTENTION = "prefixserve"  # the name under which `_attend` is registered with transformers


class VisionTower:
    """Turns each square tile of an image into `tile_tokens` embeddings for the decoder."""

    def __init__(self, checkpoint: Checkpoint, kernels: Kernels) -> None:
        config = checkpoint.config
        vision = checkpoint.config.vision_config
        self.token_id: int = config.image_token_id
        self.tile_tokens = (vision.image_size // vision.patch_size // config.scale_factor) ** 2
        self._kernels = kernels
        self._patch_size = vision.patch_size
        try:
            self._processor: Any = Idefics3ImageProcessorPil.from_pretrained(checkpoint.folder)
        except OSError as error:
            raise ModelError(f"model {checkpoint.name!r} has no image processor: {error}") from None
        with torch.device("meta"):
            self.tower = Idefics3VisionTransformer(vision)
            self._connector = Idefics3Connector(config)
        if kernels.name == "cpu":
            _use_kernels(self.tower, kernels)
        files = SafetensorsFiles(checkpoint)
        _load(self.tower.eval(), "model.vision_model", files, kernels)
        _load(self._connector, "model.connector", files, kernels)

    def tiles(self, data: bytes, split: bool) -> np.ndarray:
        """Cut an image into uint8 `[tiles, 3, edge, edge]`. This may run on any thread."""
        return tiles_of(self._processor, data, split)

    def encode(self, tile: np.ndarray) -> Generator[None, None, Tensor]:
        """Return a tile's features, `[tile_tokens, hidden size]`, on the host.

        This is a generator that pauses after each layer, so that the caller can run steps in
        between.
        """
        pixels = torch.from_numpy(pixel_values(self._processor, tile))
        pixels = pixels.to(self._kernels.device, self._kernels.dtype)
        grid = [edge // self._patch_size for edge in tile.shape[1:]]
        unpadded = torch.ones(1, *grid, dtype=torch.bool, device=pixels.device)
        states = self.tower.embeddings(pixels[None], unpadded)  # [1, patches, tower's hidden size]
        for layer in self.tower.encoder.layers:
            states = layer(states, None)
            yield
        return self._connector(self.tower.post_layernorm(states))[0].cpu()


def tiles_of(processor: Any, data: bytes, split: bool) -> np.ndarray:
    """Resize an image and cut it into tiles, as uint8 `[tiles, 3, edge, edge]`.

    Tiles stay bytes, a quarter of the size of floats, while they wait for the tower.
    """
    width, height, _ = read_header(data)
    if processor.do_resize:
        shape_only = np.empty((0, height, width))
        height, width = get_resize_output_image_size(shape_only, processor.size.longest_edge)
    image = resized_rgb(data, (width, height), processor.resample)
    steps_off = dict.fromkeys(("do_resize", "do_rescale", "do_normalize", "do_pad"), False)
    batch = processor([[image]], do_image_splitting=split, **steps_off)
    return np.stack(batch["pixel_values"][0])


def pixel_values(processor: Any, tile: np.ndarray) -> np.ndarray:
    """Rescale and normalize a tile: the processor's last steps, which `tiles_of` leaves out."""
    if processor.do_rescale:
        tile = processor.rescale(tile, processor.rescale_factor)
    if processor.do_normalize:
        tile = processor.normalize(tile, processor.image_mean, processor.image_std)
    return tile


def _load(module: nn.Module, name: str, files: SafetensorsFiles, kernels: Kernels) -> None:
    """Load the weights of `module` and its children. On the CPU, linear layers use our kernels."""
    for key, blank in list(module.named_parameters(recurse=False)):
        weight = files.tensor(f"{name}.{key}", blank.shape)
        weight = weight.to(kernels.device, kernels.dtype, copy=True)
        setattr(module, key, nn.Parameter(weight, requires_grad=False))
    for key, child in list(module.named_children()):
        _load(child, f"{name}.{key}", files, kernels)
        if kernels.name == "cpu" and isinstance(child, nn.Linear):
            setattr(module, key, _Linear(child, kernels))


def _use_kernels(tower: Any, kernels: Kernels) -> None:
    """Run the tower's attention and activations on the CPU kernels.

    Together with `_Linear`, this leaves torch so little to do that one thread is enough. More
    threads would spin after each of its operations, on the cores that the kernels need.
    """
    torch.set_num_threads(1)
    tower.config._attn_implementation = _ATTENTION
    for layer in tower.encoder.layers:
        layer.self_attn.kernels = kernels
        if tower.config.hidden_act == "gelu_pytorch_tanh":
            layer.mlp.activation_fn = _Gelu(kernels)


class _Linear(nn.Module):
    """A linear layer that runs on the CPU kernels, for a batch of one tile."""

    def __init__(self, linear: nn.Linear, kernels: Kernels) -> None:
        super().__init__()
        self._kernels = kernels
        self._matrix = kernels.pack(linear.weight, linear.bias)

    def forward(self, x: Tensor) -> Tensor:
        out = x.new_empty(*x.shape[:2], self._matrix.outputs)
        self._kernels.linear(x[0].contiguous(), self._matrix, out[0])
        return out


class _Gelu(nn.Module):
    """The tanh approximation of GELU, run in place on the CPU kernels."""

    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self._kernels = kernels

    def forward(self, x: Tensor) -> Tensor:
        self._kernels.activate(x[0], "gelu_tanh", x[0])
        return x


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *_: object, **__: object
) -> tuple[Tensor, None]:
    """Attend over one tile, for transformers. Each input is `[1, heads, tokens, head size]`."""
    heads, tokens, size = query[0].shape
    qkv = torch.cat([part[0].transpose(0, 1) for part in (query, key, value)], 1).flatten(1)
    starts = torch.tensor([0, tokens], dtype=torch.int32)
    out = qkv.new_empty(tokens, heads * size)
    module.kernels.segment_attention(qkv, Heads(heads, heads, size), module.scale, starts, out)
    return out[None], None


AttentionInterface.register(_ATTENTION, _attend)

"""Builds a checkpoint's vision tower, checks its tensors, and loads its weights."""

from importlib import import_module

import torch
from torch import nn
from transformers.initialization import no_init_weights

from ....kernels.choice import leave_cores_to
from ....kernels.interface import Kernels
from ..checkpoint import Checkpoint, GgufCheckpoint, VisionFiles
from ..spec import ModelSpec
from ..tensor_names import refuse_mismatch
from .cpu_modules import ATTENTION, on_kernels
from .decoder_parts import with_image_use
from .pausing import pause
from .tower import Tower
from .weights import SafetensorsTowerWeights, TowerWeights


def with_images(checkpoint: Checkpoint, model: ModelSpec) -> ModelSpec:
    """Return the decoder as the checkpoint's images need it. This reads no weights.

    Raises `ModelError` if the tower's tensors are not those that its config implies. A checkpoint
    from which the whole tower was removed takes only text.
    """
    with torch.device("meta"):
        tower = _build(checkpoint)
    weights = _weights(checkpoint, tower)
    if not weights.has_tower():
        return model
    shapes = {name: tuple(blank.shape) for name, blank in tower.state_dict().items()}
    refuse_mismatch(checkpoint, *weights.mismatch(list(shapes)))
    weights.check_shapes(shapes)
    return with_image_use(model, tower.image_use(model))


def load_tower(checkpoint: Checkpoint, kernels: Kernels) -> Tower | None:
    """Load the tower, or return None if the checkpoint has none of its tensors."""
    with no_init_weights():  # so the blank weights take no memory
        tower = _build(checkpoint)
    weights = _weights(checkpoint, tower)
    if not weights.has_tower():
        return None
    tower.device = kernels.device
    tower.dtype = kernels.dtype
    _load(tower, "", weights, kernels)
    leave_cores_to(kernels.name)
    if kernels.name == "cpu":
        tower.config.vision_config._attn_implementation = ATTENTION
    for module in tower.modules():
        if type(module).__name__.endswith("Attention"):
            module.register_forward_hook(lambda *_: pause())
    return tower.to(kernels.device).eval()


def _build(checkpoint: Checkpoint) -> Tower:
    files = checkpoint.vision
    assert isinstance(files, VisionFiles)
    return import_module(f".towers.{files.family}", __package__).FamilyTower(files)


def _weights(checkpoint: Checkpoint, tower: Tower) -> TowerWeights:
    if isinstance(checkpoint, GgufCheckpoint):
        from .gguf_weights import GgufTowerWeights  # the gguf package is slow to import

        return GgufTowerWeights(checkpoint, tower)
    return SafetensorsTowerWeights(checkpoint, tower)


def _load(module: nn.Module, prefix: str, weights: TowerWeights, kernels: Kernels) -> None:
    """Load a module and its children. On the CPU each matrix is packed before the next is read."""
    for key, blank in module.state_dict().items():
        if "." not in key:  # the module's own
            weight = weights.tensor(prefix + key, tuple(blank.shape))
            weight = weight.to(kernels.device, kernels.dtype, copy=True)
            setattr(module, key, nn.Parameter(weight, requires_grad=False))
    for key, child in list(module.named_children()):
        _load(child, f"{prefix}{key}.", weights, kernels)
        if kernels.name == "cpu":
            setattr(module, key, on_kernels(child, kernels))

"""Reads a head's weights, from a checkpoint of its own or from inside its target's."""

from dataclasses import replace

import torch
from torch import Tensor

from ....kernels.interface import Kernels
from ....kernels.linear import Matrix
from ..checkpoint import Checkpoint, GgufCheckpoint, ModelError
from ..loading.gguf.source import GgufSource
from ..loading.packer import Packer
from ..loading.safetensors import SafetensorsFiles, SafetensorsSource, tensor_names
from ..loading.source import OUTPUT_LAYER, WeightSource
from .base import Head, HeadSpec
from .gguf import GgufHeadSource
from .mtp import MtpHead
from .parts import OFFSETS


def canonical_name(stored: str) -> str:
    """Return the name by which the layers ask for a tensor of a head's own checkpoint."""
    return stored.removeprefix("model.").replace("midlayer.", "layers.0.")


def own_head_prefix(head: Head, checkpoint: Checkpoint) -> str | None:
    """Return what precedes the names of an MTP head's tensors, or None if there are none."""
    assert isinstance(head, MtpHead)
    ending = f"{head.embedding_norm.name}.weight"
    if isinstance(checkpoint, GgufCheckpoint):
        return "" if ending.replace("layers.", "blk.") in checkpoint.file.tensors else None
    names = (name for name in tensor_names(checkpoint) if name.endswith(ending))
    return min((name.removesuffix(ending) for name in names), key=len, default=None)


def following_update(spec: HeadSpec, update: Checkpoint) -> HeadSpec:
    """Return the head for updated weights: the update's own if it has one, or else the old one."""
    prefix = None if spec.prefix is None else own_head_prefix(spec.head, update)
    return spec if prefix is None else replace(spec, checkpoint=update, prefix=prefix)


def open_head_source(spec: HeadSpec, kernels: Kernels, quantization: str | None) -> WeightSource:
    packer = Packer(kernels, quantization)
    if not isinstance(spec.checkpoint, GgufCheckpoint):
        return _HeadTensors(spec.checkpoint, packer, spec.prefix)
    if spec.prefix is None:
        return GgufHeadSource(spec.checkpoint, packer, spec.layer_config)
    return GgufSource(spec.checkpoint, packer)


class _HeadTensors(SafetensorsSource):
    """Safetensors under a head's names. Its vectors may be lists of token ids."""

    def __init__(self, checkpoint: Checkpoint, packer: Packer, prefix: str | None) -> None:
        super().__init__(checkpoint, packer, "embed_tokens")
        self._head_prefix = prefix or ""
        stored = SafetensorsFiles(checkpoint).files if prefix is None else ()
        self._stored_names = {canonical_name(name): name for name in stored}

    def vector(self, name: str, *shape: int) -> Tensor:
        stored = self._files.find(self._stored_name(name))
        if stored is None or stored.is_floating_point():
            return super().vector(name, *shape)
        if stored.shape != shape:
            raise ModelError(
                f"the head {self.name!r}: {name} has the shape {tuple(stored.shape)}, but its "
                f"config implies {shape}"
            )
        return stored.to(self._packer.device, torch.float32)  # exact for any vocabulary

    def table(self, name: str, tokens: range, columns: int) -> Matrix:
        """Check a reduced output layer's rows too, since a table that lacks some is padded."""
        offsets, output = self._files.find(OFFSETS), self._find(name, "weight")
        if name == OUTPUT_LAYER and offsets is not None and output is not None:
            self._tensor(f"{name}.weight", len(offsets), columns)
        return super().table(name, tokens, columns)

    def _stored_name(self, name: str) -> str:
        return self._stored_names.get(name, self._head_prefix + name)

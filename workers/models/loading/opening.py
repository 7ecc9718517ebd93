"""The weight source for a checkpoint's file format."""

import torch

from ....kernels.interface import Kernels
from ..checkpoint import Checkpoint, GgufCheckpoint, ModelError
from .gguf.source import GgufSource, stored_dtype
from .packing import AT_LOAD, Packer
from .safetensors import SafetensorsFiles, SafetensorsSource
from .source import WeightSource


def weight_dtype(checkpoint: Checkpoint, setting: str) -> torch.dtype:
    """Of the weights that are not quantised."""
    if isinstance(checkpoint, GgufCheckpoint):
        return stored_dtype(checkpoint) if setting == "auto" else getattr(torch, setting)
    return SafetensorsFiles(checkpoint).weight_dtype(setting)


def at_load(checkpoint: Checkpoint, quantization: str | None) -> str | None:
    """The type to quantise to. As in vLLM, the setting may instead name the checkpoint's own."""
    if quantization is None or quantization in AT_LOAD:
        return quantization
    own = checkpoint.quantisation.method if checkpoint.quantisation else None
    own = "gguf" if isinstance(checkpoint, GgufCheckpoint) else own
    if own is None or own.partition("_")[0] != quantization.partition("_")[0]:
        raise ModelError(
            f"quantization is {quantization!r}, but model {checkpoint.name!r} is "
            f"{own or 'not quantised'}; leave it out, or use {' or '.join(AT_LOAD)} to quantise it"
        )
    return None


def open_source(
    checkpoint: Checkpoint, kernels: Kernels, embedding: str, quantization: str | None = None
) -> WeightSource:
    packer = Packer(kernels, at_load(checkpoint, quantization))
    if isinstance(checkpoint, GgufCheckpoint):
        return GgufSource(checkpoint, packer)
    return SafetensorsSource(checkpoint, packer, embedding)

"""Opens the weight source that suits a checkpoint's file format."""

import torch

from ....kernels.interface import Kernels
from ..checkpoint import Checkpoint, GgufCheckpoint, ModelError
from .gguf.source import GgufSource, stored_dtype
from .packer import AT_LOAD, Packer
from .safetensors import SafetensorsFiles, SafetensorsSource
from .source import WeightSource


def weight_dtype(checkpoint: Checkpoint, setting: str) -> torch.dtype:
    """Return the type of the weights that are not quantised, given the `dtype` setting."""
    if isinstance(checkpoint, GgufCheckpoint):
        return stored_dtype(checkpoint) if setting == "auto" else getattr(torch, setting)
    return SafetensorsFiles(checkpoint).weight_dtype(setting)


def at_load(checkpoint: Checkpoint, quantization: str | None) -> str | None:
    """Return the type to quantise weights to as they load, given the `quantization` setting.

    As in vLLM, the setting may instead name the checkpoint's own method, which gives None.
    """
    if quantization is None or quantization in AT_LOAD:
        return quantization
    if isinstance(checkpoint, GgufCheckpoint):
        method: str | None = "gguf"
    else:
        method = checkpoint.quantisation.method if checkpoint.quantisation else None
    if method is None or method.partition("_")[0] != quantization.partition("_")[0]:
        raise ModelError(
            f"quantization is {quantization!r}, but model {checkpoint.name!r} is "
            f"{method or 'not quantised'}; leave it out, or use {' or '.join(AT_LOAD)} to "
            "quantise it"
        )
    return None


def open_source(
    checkpoint: Checkpoint, kernels: Kernels, embedding: str, quantization: str | None = None
) -> WeightSource:
    """Return the checkpoint's weights. `embedding` is the name of the decoder's input table."""
    packer = Packer(kernels, at_load(checkpoint, quantization))
    if isinstance(checkpoint, GgufCheckpoint):
        return GgufSource(checkpoint, packer)
    return SafetensorsSource(checkpoint, packer, embedding)

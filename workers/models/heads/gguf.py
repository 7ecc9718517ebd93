"""Reads an EAGLE-3 or DFlash head from the GGUF file that llama.cpp's converter makes of it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....kernels.linear import Matrix
from ..checkpoint import GgufCheckpoint, ModelError
from ..checkpoint.gguf.families import dense
from ..checkpoint.gguf.families.metadata import ROTARY_DIVISORS, Metadata
from ..checkpoint.gguf.file import GgufFile, StoredTensor
from ..checkpoint.gguf.names import stored_names
from ..loading.gguf.conventions import Conventions
from ..loading.gguf.source import GgufSource
from ..loading.packer import Packer
from .parts import OFFSETS

ARCHITECTURES = ("eagle3", "dflash")
# The modules that no decoder has, with their names in a GGUF file.
_RENAMED = {
    "layers.0.hidden_norm": "layers.0.attn_norm_2",
    "input_norm": "enc.output_norm",
    "hidden_norm": "enc.output_norm",
    "markov_head.markov_w1": "markov_w1",
    "markov_head.markov_w2": "markov_w2",
    "confidence_head.proj": "conf_proj",
}


def read_head_config(file: GgufFile) -> dict[str, Any]:
    """Return the flat config that the head would have beside safetensors."""
    metadata, tensors = Metadata(file), file.tensors
    is_eagle = file.architecture == "eagle3"
    try:
        config = dense.llama(metadata) if is_eagle else dense.qwen(metadata, "qwen3")
    except (TypeError, ValueError, ZeroDivisionError, LookupError) as error:
        raise ModelError(f"{file.name} has unusable {file.architecture} keys: {error}") from error
    config |= metadata.present_fields(
        "",
        aux_hidden_state_layer_ids="target_layers",
        target_hidden_size="target_hidden_size",
        norm_before_residual="norm_before_residual",
        norm_before_fc="norm_before_fc",
        block_size="block_size",
        sample_from_anchor="sample_from_anchor",
        is_causal="attention.causal",
        conv_kernel_size="conv_kernel_size",
        attention_value_scale="attention.value_scale",
        final_logit_softcapping="final_logit_softcapping",
        input_embedding_scale="embedding_scale",
        output_multiplier="logit_scale",
    )
    config["mask_token_id"] = file.metadata.get("tokenizer.ggml.mask_token_id")
    config["draft_vocab_size"] = tensors[OFFSETS].shape[0] if OFFSETS in tensors else None
    if markov := tensors.get("markov_w1.weight"):
        config["markov_rank"] = markov.shape[-1]
    if confidence := tensors.get("conf_proj.weight"):
        config["enable_confidence_head"] = True
        config["confidence_head_with_markov"] = confidence.shape[-1] > config["hidden_size"]
    return config


def stored_modules(file: GgufFile) -> set[str]:
    return {name.rpartition(".")[0] or name for name in file.tensors.keys() - {ROTARY_DIVISORS}}


def module_in_file(file: GgufFile, module: str) -> str:
    """Return the file's name for one of a head's modules."""
    return stored_names(file, _RENAMED.get(module, module))[0]


class GgufHeadSource(GgufSource):
    """A head's tensors, under the names that its safetensors would have."""

    def __init__(self, checkpoint: GgufCheckpoint, packer: Packer, config: Any) -> None:
        """`config` is that of the head's layers."""
        self.name = checkpoint.name
        self._packer = packer
        self._file = checkpoint.file
        self._config = config
        self._conventions = Conventions(config.model_type, config)

    def vector(self, name: str, *shape: int) -> Tensor:
        if name != OFFSETS:
            return super().vector(name, *shape)
        stored = self._tensor(name, *shape)  # It holds the target's ids, and not their offsets.
        ids = torch.from_numpy(np.frombuffer(stored.rows(0, 1), np.int64))
        return (ids - torch.arange(len(ids))).to(self._packer.device, torch.float32)

    def table(self, name: str, tokens: range, columns: int) -> Matrix:
        return super().table(_RENAMED.get(name, name), tokens, columns)

    def _has(self, name: str) -> bool:
        return super()._has(_renamed(name))

    def _tensors(self, name: str, *shape: int, joined: int = 0) -> list[StoredTensor]:
        return super()._tensors(_renamed(name), *shape, joined=joined)


def _renamed(tensor: str) -> str:
    module, dot, part = tensor.rpartition(".")
    return _RENAMED.get(module, module) + dot + part

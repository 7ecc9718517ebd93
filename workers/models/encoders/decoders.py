"""Runs a language model's layers as an encoder, which keeps no KV between passes.

This serves Qwen3-Embedding, Qwen3-Reranker, EmbeddingGemma, classifiers and reward models.
"""

import time
from copy import copy
from typing import NoReturn

import torch
from torch import Tensor

from ....kernels.interface import Kernels
from ..architectures.config import ModelConfig
from ..architectures.registry import ARCHITECTURES
from ..checkpoint import Checkpoint, ModelError
from ..layers.base import Forward, Workspace
from ..layers.mixers.attention import Attention
from ..loading.opening import open_source
from ..spec import ModelSpec
from ..tensor_names import check_tensor_names
from .attention import PackedBatch, ScratchCache, over_segments
from .base import ClassifierSpec, Encoder, HeadLayer, Segments, require

_AUTO_CLASSES = (
    "AutoModel",
    "AutoModelForSequenceClassification",
    "AutoModelForTokenClassification",
)


class _LazyWorkspace(Workspace):
    """A workspace whose buffers are not zeroed.

    They are sized for the longest input, and this way a CPU commits their pages only when such an
    input comes.
    """

    def scratch(self, name: str, columns: int) -> Tensor:
        size = (self.step_tokens, columns)
        kernels = self.kernels
        return self.shared(
            (name, columns), lambda: torch.empty(size, dtype=kernels.dtype, device=kernels.device)
        )


class DecoderEncoder(Encoder):
    """An encoder made from a decoder family's layers, with its attention replaced."""

    classifies_pairs = False  # such a model expects a pair inside a prompt that no file states

    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, capacity_tokens: int) -> None:
        self._kernels = kernels
        self._model = model = _describe(checkpoint)
        source = open_source(checkpoint, kernels, model.embeddings.name)
        workspace = _LazyWorkspace(kernels, capacity_tokens, capacity_tokens)
        tokens = range(model.vocabulary)
        self._word_embeddings = source.table(model.embeddings.name, tokens, model.hidden_size)
        for part in (*model.layers, model.final_norm):
            part.load(source, workspace)
        self._buffers = [
            workspace.scratch(name, model.hidden_size) for name in ("residual", "hidden")
        ]
        self._cache = ScratchCache(kernels, model.caches)

    @classmethod
    def check(cls, checkpoint: Checkpoint) -> None:
        checkpoint.quantisation  # noqa: B018 (refuses a kind that cannot be read)
        require(checkpoint, "is_causal", None, [None, not _is_bidirectional(checkpoint)])
        require(checkpoint, "per_layer_config", None, [None])
        auto_map = checkpoint.raw_config.get("auto_map") or {}
        if remote := next(filter(None, map(auto_map.get, _AUTO_CLASSES)), None):
            raise ModelError(
                f"encoder {checkpoint.name!r} has an auto_map to its own code, {remote}, "
                "which is never run"
            )
        _describe(checkpoint)

    @classmethod
    def check_tensor_names(cls, checkpoint: Checkpoint) -> None:
        check_tensor_names(checkpoint, _describe(checkpoint))

    @classmethod
    def classifier(cls, checkpoint: Checkpoint, per_token: bool) -> ClassifierSpec:
        has_bias = per_token and checkpoint.raw_config.get("token_classification_bias", True)
        return ClassifierSpec((HeadLayer("score", has_bias=has_bias),), "lasttoken")

    @classmethod
    def may_generate(cls, checkpoint: Checkpoint) -> bool:
        listed = checkpoint.raw_config.get("architectures") or ()
        encodes = any(name.endswith(("Model", "Classification")) for name in listed)
        return not encodes and not _is_bidirectional(checkpoint)

    @classmethod
    def max_positions(cls, checkpoint: Checkpoint) -> int:
        return _describe(checkpoint).context_tokens

    def forward(self, segments: Segments, first_only: bool = False) -> Tensor:
        kernels = self._kernels
        model = self._model
        tokens, positions, starts = segments.on(kernels.device)
        residual, hidden = (buffer[: len(tokens)] for buffer in self._buffers)
        lengths = segments.segment_length_of_token.to(kernels.device)
        batch = PackedBatch(tokens, positions, (), starts=starts, lengths=lengths)
        self._cache.prepare(segments)
        forward = Forward(kernels, batch, self._cache.kv, _no_state, residual, hidden)
        kernels.embed(tokens, self._word_embeddings, model.embeddings.scale, residual)
        for layer in model.layers:
            self.progress_at = time.monotonic()
            layer.run(forward)
        model.final_norm.read_residual(forward)
        return hidden[starts[:-1]] if first_only else hidden


def _is_bidirectional(checkpoint: Checkpoint) -> bool:
    config = checkpoint.raw_config
    return config["model_type"] == "gemma3_text" and bool(config.get("use_bidirectional_attention"))


def _describe(checkpoint: Checkpoint) -> ModelSpec:
    """Describe the model as its decoder family does, but with attention over segments."""
    text = copy(checkpoint.config)
    bidirectional = _is_bidirectional(checkpoint)
    if bidirectional:
        # The family would refuse it, since cached attention is causal.
        text.use_bidirectional_attention = False
    model = ARCHITECTURES[text.model_type](ModelConfig(checkpoint.name, text, tied=True))
    for layer in model.layers:
        for branch in layer.branches:
            if isinstance(branch.sublayer, Attention):
                branch.sublayer = over_segments(branch.sublayer, bidirectional)
    return model


def _no_state(layer: int) -> NoReturn:
    raise AssertionError(f"layer {layer} of an encoder has no recurrent state")

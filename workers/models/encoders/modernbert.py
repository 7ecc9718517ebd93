"""ModernBERT: rotary positions, gated MLPs, and local attention in most layers."""

import time
from dataclasses import dataclass

import torch
from torch import Tensor

from ....kernels.interface import EVERYWHERE, AttentionWindow, Heads, Kernels, Rotation
from ....kernels.linear import Matrix
from ..architectures.config import FULL, ModelConfig
from ..checkpoint import Checkpoint
from ..layers.rotary import Rotary
from ..loading.safetensors import tensor_names
from ..tensor_names import refuse_mismatch
from .base import ClassifierSpec, Encoder, HeadLayer, Segments, require
from .bert import ACTIVATIONS, Norm, TensorReader, refuse_quantised, stored_prefix

_PREFIX = "model."
_WORDS = "embeddings.tok_embeddings.weight"
_HEAD_ACTIVATIONS = {"gelu": "GELU", "silu": "SiLU", "relu": "ReLU", "tanh": "Tanh"}


@dataclass(frozen=True)
class _Layer:
    """One layer's weights, in the order in which they are used."""

    attention_norm: Norm | None  # the first layer has none
    qkv: Matrix
    rotation: Rotation
    window: AttentionWindow
    attention_output: Matrix
    mlp_norm: Norm
    gate_up: Matrix
    down: Matrix


class ModernBert(Encoder):
    """ModernBERT, which has a LayerNorm before each sublayer and one at the end."""

    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, capacity_tokens: int) -> None:
        weights = TensorReader(checkpoint, kernels, _PREFIX)
        config = checkpoint.config
        hidden_size = config.hidden_size
        heads = config.num_attention_heads
        self._kernels = kernels
        self._heads = Heads(heads, heads, hidden_size // heads)
        self._activation = ACTIVATIONS[config.hidden_activation]
        self._eps = config.norm_eps
        rotations = {
            kind: Rotation(rotary.table(config.max_position_embeddings).to(kernels.device))
            for kind, rotary in _rotaries(checkpoint).items()
        }
        local = AttentionWindow(config.local_attention // 2, config.local_attention // 2)

        def norm(name: str) -> Norm:
            return weights.norm(name, config.norm_bias)

        def layer(index: int, kind: str) -> _Layer:
            name = f"layers.{index}"
            return _Layer(
                attention_norm=norm(f"{name}.attn_norm") if index else None,
                qkv=weights.matrix(f"{name}.attn.Wqkv", has_bias=config.attention_bias),
                rotation=rotations[kind],
                window=EVERYWHERE if kind == FULL else local,
                attention_output=weights.matrix(f"{name}.attn.Wo", has_bias=config.attention_bias),
                mlp_norm=norm(f"{name}.mlp_norm"),
                gate_up=weights.matrix(f"{name}.mlp.Wi", has_bias=config.mlp_bias),
                down=weights.matrix(f"{name}.mlp.Wo", has_bias=config.mlp_bias),
            )

        self._word_embeddings = kernels.pack(weights.tensor(_WORDS))
        self._embedding_norm = norm("embeddings.norm")
        self._layers = [layer(index, kind) for index, kind in enumerate(config.layer_types)]
        self._final_norm = norm("final_norm")
        # Activations, in the order in which `forward` unpacks them.
        self._buffers = [
            torch.empty(capacity_tokens, columns, dtype=kernels.dtype, device=kernels.device)
            for columns in (*[hidden_size] * 3, 3 * hidden_size, 2 * config.intermediate_size)
        ]

    @classmethod
    def check(cls, checkpoint: Checkpoint) -> None:
        require(checkpoint, "hidden_activation", "gelu", list(ACTIVATIONS))
        require(checkpoint, "is_causal", False, [False, None])
        refuse_quantised(checkpoint)
        _rotaries(checkpoint)

    @classmethod
    def check_tensor_names(cls, checkpoint: Checkpoint) -> None:
        config = checkpoint.config
        stored = tensor_names(checkpoint)
        prefix = stored_prefix(stored, _PREFIX)
        has_bias = dict.fromkeys(("embeddings.norm", "final_norm"), config.norm_bias)
        for index in range(config.num_hidden_layers):
            in_layer = dict.fromkeys(("attn.Wqkv", "attn.Wo"), config.attention_bias)
            in_layer |= dict.fromkeys(("mlp.Wi", "mlp.Wo"), config.mlp_bias)
            in_layer["mlp_norm"] = config.norm_bias
            if index:
                in_layer["attn_norm"] = config.norm_bias
            has_bias |= {f"layers.{index}.{name}": bias for name, bias in in_layer.items()}
        read = {prefix + _WORDS, *(f"{prefix}{name}.weight" for name in has_bias)}
        read |= {f"{prefix}{name}.bias" for name, bias in has_bias.items() if bias}
        unread = [name for name in stored - read if name.startswith(f"{prefix}layers.")]
        refuse_mismatch(checkpoint, read - stored, unread)

    @classmethod
    def classifier(cls, checkpoint: Checkpoint, per_token: bool) -> ClassifierSpec:
        require(checkpoint, "classifier_activation", "gelu", list(_HEAD_ACTIVATIONS))
        require(checkpoint, "classifier_pooling", "cls", ["cls", "mean"])
        config = checkpoint.config
        activation = _HEAD_ACTIVATIONS[config.classifier_activation]
        layers = (
            HeadLayer("head.dense", activation, config.classifier_bias),
            HeadLayer("head.norm", has_bias=config.norm_bias, norm_eps=config.norm_eps),
            HeadLayer("classifier"),
        )
        return ClassifierSpec(layers, config.classifier_pooling)

    @classmethod
    def max_positions(cls, checkpoint: Checkpoint) -> int:
        return checkpoint.config.max_position_embeddings

    def forward(self, segments: Segments, first_only: bool = False) -> Tensor:
        kernels = self._kernels
        heads = self._heads
        tokens, positions, starts = segments.on(kernels.device)
        # Each is [tokens, hidden size], but qkv is 3 times as wide and inner holds gates and ups.
        residual, hidden, attended, qkv, inner = (each[: len(tokens)] for each in self._buffers)
        gate, up = inner.chunk(2, 1)
        kernels.embed(tokens, self._word_embeddings, 1.0, hidden)
        self._norm(hidden, self._embedding_norm, residual)
        for layer in self._layers:
            self.progress_at = time.monotonic()
            norm = layer.attention_norm
            kernels.linear(self._norm(residual, norm, hidden) if norm else residual, layer.qkv, qkv)
            kernels.rotate_and_store(qkv, heads, positions, layer.rotation, None, None)
            kernels.segment_attention(qkv, heads, heads.size**-0.5, starts, attended, layer.window)
            kernels.linear(attended, layer.attention_output, hidden)
            kernels.add_scaled(residual, 1.0, residual, hidden)
            kernels.linear(self._norm(residual, layer.mlp_norm, hidden), layer.gate_up, inner)
            kernels.activate(gate, self._activation, gate, up)
            kernels.linear(gate, layer.down, hidden)
            kernels.add_scaled(residual, 1.0, residual, hidden)
        self._norm(residual, self._final_norm, hidden)
        return hidden[starts[:-1]] if first_only else hidden

    def _norm(self, x: Tensor, norm: Norm, out: Tensor) -> Tensor:
        self._kernels.layer_norm(x, norm.weight, norm.bias, self._eps, out)
        return out


def _rotaries(checkpoint: Checkpoint) -> dict[str, Rotary]:
    """Return the rotary embedding of each type of layer, and refuse one that is not supported."""
    text = checkpoint.config
    config = ModelConfig(checkpoint.name, text, tied=True)
    head_size = text.hidden_size // text.num_attention_heads
    for kind in text.layer_types:
        config.window(kind)  # refuses an unknown type
    return {kind: config.rotary(kind, head_size) for kind in set(text.layer_types)}

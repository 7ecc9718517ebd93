"""BERT and its RoBERTa relatives."""

import time
from dataclasses import dataclass

import torch
from torch import Tensor

from ....kernels.interface import Activation, Heads, Kernels, Matrix
from ..checkpoint import Checkpoint
from ..loading.safetensors import SafetensorsFiles
from .base import Encoder, Segments, require

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
}


@dataclass(frozen=True)
class _Norm:
    weight: Tensor
    bias: Tensor


@dataclass(frozen=True)
class _Layer:
    qkv: Matrix
    mix: Matrix
    attention_norm: _Norm
    up: Matrix
    down: Matrix
    output_norm: _Norm


class _Weights:
    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, prefix: str) -> None:
        self._files = files = SafetensorsFiles(checkpoint)
        self._prefix = prefix if f"{prefix}embeddings.word_embeddings.weight" in files else ""
        self._kernels = kernels

    def tensor(self, name: str) -> Tensor:
        return self._files.tensor(self._prefix + name)

    def matrix(self, *names: str) -> Matrix:
        weight, bias = (
            torch.cat([self.tensor(f"{name}.{part}") for name in names])
            for part in ("weight", "bias")
        )
        return self._kernels.pack(weight, bias)

    def norm(self, name: str) -> _Norm:
        name += ".LayerNorm."
        from_tensorflow = f"{self._prefix}{name}gamma" in self._files
        parts = ("gamma", "beta") if from_tensorflow else ("weight", "bias")
        device = self._kernels.device
        return _Norm(*(self.tensor(name + p).to(device, torch.float32, copy=True) for p in parts))

    def layer(self, index: int) -> _Layer:
        at = f"encoder.layer.{index}"
        return _Layer(
            qkv=self.matrix(*(f"{at}.attention.self.{p}" for p in ("query", "key", "value"))),
            mix=self.matrix(f"{at}.attention.output.dense"),
            attention_norm=self.norm(f"{at}.attention.output"),
            up=self.matrix(f"{at}.intermediate.dense"),
            down=self.matrix(f"{at}.output.dense"),
            output_norm=self.norm(f"{at}.output"),
        )


class Bert(Encoder):
    classifier = ("bert.pooler.dense", "classifier")
    prefix = "bert."  # of the tensors' names, in a checkpoint that has a head
    counts_from_pad = False  # positions start after the pad id, and pad tokens take that id

    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, capacity_tokens: int) -> None:
        weights, config = _Weights(checkpoint, kernels, self.prefix), checkpoint.config
        size, heads = config.hidden_size, config.num_attention_heads
        self._kernels = kernels
        self._heads = Heads(heads, heads, size // heads)
        self._activation = _ACTIVATIONS[config.hidden_act]
        self._eps = config.layer_norm_eps
        self._pad = config.pad_token_id if self.counts_from_pad else None

        self._words = kernels.pack(weights.tensor("embeddings.word_embeddings.weight"))
        positions = weights.tensor("embeddings.position_embeddings.weight").float()
        types = weights.tensor("embeddings.token_type_embeddings.weight").float()[:2]
        self._types = len(types)
        self._places = kernels.pack((positions[:, None] + types).flatten(0, 1))
        self._embedding_norm = weights.norm("embeddings")
        self._layers = [weights.layer(index) for index in range(config.num_hidden_layers)]

        self._buffers = [
            torch.empty(capacity_tokens, columns, dtype=kernels.dtype, device=kernels.device)
            for columns in (size, size, size, 3 * size, config.intermediate_size)
        ]

    @classmethod
    def check(cls, checkpoint: Checkpoint) -> None:
        require(checkpoint, "hidden_act", "gelu", list(_ACTIVATIONS))
        require(checkpoint, "position_embedding_type", "absolute", ["absolute"])
        require(checkpoint, "is_decoder", False, [False])

    @classmethod
    def most_tokens(cls, checkpoint: Checkpoint) -> int:
        config = checkpoint.config
        unused = config.pad_token_id + 1 if cls.counts_from_pad else 0
        return config.max_position_embeddings - unused

    def forward(self, segments: Segments, first_only: bool = False) -> Tensor:
        kernels = self._kernels
        tokens, places, starts = (
            x.to(kernels.device) for x in (segments.tokens, self._place(segments), segments.starts)
        )
        hidden, attended, change, qkv, wide = (buffer[: len(tokens)] for buffer in self._buffers)
        kernels.embed(tokens, self._words, 1.0, hidden)
        kernels.embed(places, self._places, 1.0, change)
        self._add_and_norm(hidden, change, self._embedding_norm)
        for layer in self._layers:
            self.progress_at = time.monotonic()
            kernels.linear(hidden, layer.qkv, qkv)
            kernels.segment_attention(qkv, self._heads, self._heads.size**-0.5, starts, attended)
            if first_only and layer is self._layers[-1]:
                hidden, attended = hidden[starts[:-1]], attended[starts[:-1]]
                change, wide = change[: len(hidden)], wide[: len(hidden)]
            kernels.linear(attended, layer.mix, change)
            self._add_and_norm(hidden, change, layer.attention_norm)
            kernels.linear(hidden, layer.up, wide)
            kernels.activate(wide, self._activation, wide)
            kernels.linear(wide, layer.down, change)
            self._add_and_norm(hidden, change, layer.output_norm)
        return hidden

    def _add_and_norm(self, hidden: Tensor, change: Tensor, norm: _Norm) -> None:
        self._kernels.layer_norm(change, norm.weight, norm.bias, self._eps, hidden, hidden)

    def _place(self, segments: Segments) -> Tensor:
        """Each token's row in the table of summed position and type embeddings."""
        lengths = segments.starts.diff()
        first = segments.starts[:-1].repeat_interleave(lengths)
        positions = torch.arange(len(first)) - first
        types = positions >= segments.type_starts.repeat_interleave(lengths)
        if self._pad is not None:
            real = segments.tokens != self._pad
            seen = real.cumsum(0)
            positions = (seen - seen[first] + real[first]) * real + self._pad
        return (positions * self._types + types * (self._types > 1)).int()


class Roberta(Bert):
    classifier = ("classifier.dense", "classifier.out_proj")
    prefix = "roberta."
    counts_from_pad = True

"""BERT and its RoBERTa relatives."""

import time
from dataclasses import dataclass

import torch
from torch import Tensor

from ....kernels.interface import EVERYWHERE, AttentionWindow, Heads, Kernels
from ....kernels.linear import Activation, Matrix
from ..checkpoint import Checkpoint, ModelError
from ..loading.safetensors import SafetensorsFiles, tensor_names
from ..tensor_names import refuse_mismatch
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


class Weights:
    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, prefix: str) -> None:
        self._files = files = SafetensorsFiles(checkpoint)
        self._prefix = prefix if f"{prefix}embeddings.word_embeddings.weight" in files else ""
        self._kernels = kernels

    def tensor(self, name: str) -> Tensor:
        """A copy, since a tensor that stays mapped would follow later edits of its file."""
        return self._files.tensor(self._prefix + name).clone()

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

    def layer(self, index: int, attention: tuple[str, ...]) -> _Layer:
        at = f"encoder.layer.{index}"
        *qkv, mix, norm = (f"{at}.{name}" for name in attention)
        return _Layer(
            qkv=self.matrix(*qkv),
            mix=self.matrix(mix),
            attention_norm=self.norm(norm),
            up=self.matrix(f"{at}.intermediate.dense"),
            down=self.matrix(f"{at}.output.dense"),
            output_norm=self.norm(f"{at}.output"),
        )


class Bert(Encoder):
    classifier = ("bert.pooler.dense", "classifier")
    prefix = "bert."  # of the tensors' names, in a checkpoint that has a head
    counts_from_pad = False  # positions start after the pad id, and pad tokens take that id
    # The names of a layer's projections, and of the module that holds their norm.
    attention: tuple[str, ...] = (
        "attention.self.query",
        "attention.self.key",
        "attention.self.value",
        "attention.output.dense",
        "attention.output",
    )
    tables: tuple[str, ...] = (
        "embeddings.word_embeddings",
        "embeddings.position_embeddings",
        "embeddings.token_type_embeddings",
    )

    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, capacity_tokens: int) -> None:
        weights = Weights(checkpoint, kernels, self.prefix)
        config = checkpoint.config
        size = config.hidden_size
        heads = config.num_attention_heads
        self._kernels = kernels
        self._heads = Heads(heads, heads, size // heads)
        self._activation = _ACTIVATIONS[config.hidden_act]
        self._eps = config.layer_norm_eps
        self._pad = config.pad_token_id if self.counts_from_pad else None

        self._words = kernels.pack(weights.tensor("embeddings.word_embeddings.weight"))
        places = self._place_table(weights)
        self._types = places.shape[1]
        self._places = kernels.pack(places.flatten(0, 1))
        self._reach = self._attention_reach(weights, self.most_tokens(checkpoint))
        self._embedding_norm = weights.norm("embeddings")
        self._layers = [weights.layer(i, self.attention) for i in range(config.num_hidden_layers)]

        self._buffers = [
            torch.empty(capacity_tokens, columns, dtype=kernels.dtype, device=kernels.device)
            for columns in (size, size, size, 3 * size, config.intermediate_size)
        ]

    @classmethod
    def check(cls, checkpoint: Checkpoint) -> None:
        require(checkpoint, "hidden_act", "gelu", list(_ACTIVATIONS))
        require(checkpoint, "position_embedding_type", "absolute", ["absolute"])
        require(checkpoint, "is_decoder", False, [False])
        if quantisation := checkpoint.quantisation:
            raise ModelError(
                f"encoder {checkpoint.name!r} is quantised with {quantisation.method}; "
                f"{checkpoint.raw_config['model_type']} needs weights that are not quantised"
            )

    @classmethod
    def check_tensor_names(cls, checkpoint: Checkpoint) -> None:
        stored = {
            name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("Norm.beta", "Norm.bias")
            for name in tensor_names(checkpoint)
        }
        prefix = cls.prefix if f"{cls.prefix}{cls.tables[0]}.weight" in stored else ""
        count = checkpoint.config.num_hidden_layers
        layers = tuple(f"{prefix}encoder.layer.{index}." for index in range(count))
        *projections, norm = cls.attention
        in_layer = (*projections, f"{norm}.LayerNorm")
        in_layer += ("intermediate.dense", "output.dense", "output.LayerNorm")
        modules = [f"{prefix}embeddings.LayerNorm", *(at + m for at in layers for m in in_layer)]
        read = {f"{module}.{part}" for module in modules for part in ("weight", "bias")}
        read |= {f"{prefix}{table}.weight" for table in cls.tables}
        unread = [name for name in stored - read if name.startswith(layers)]
        refuse_mismatch(checkpoint, read - stored, unread)

    @classmethod
    def most_tokens(cls, checkpoint: Checkpoint) -> int:
        config = checkpoint.config
        unused = config.pad_token_id + 1 if cls.counts_from_pad else 0
        return config.max_position_embeddings - unused

    def forward(self, segments: Segments, first_only: bool = False) -> Tensor:
        kernels = self._kernels
        heads = self._heads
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
            kernels.segment_attention(qkv, heads, heads.size**-0.5, starts, attended, self._reach)
            if first_only and layer is self._layers[-1]:
                hidden = hidden[starts[:-1]]
                attended = attended[starts[:-1]]
                change = change[: len(hidden)]
                wide = wide[: len(hidden)]
            kernels.linear(attended, layer.mix, change)
            self._add_and_norm(hidden, change, layer.attention_norm)
            kernels.linear(hidden, layer.up, wide)
            kernels.activate(wide, self._activation, wide)
            kernels.linear(wide, layer.down, change)
            self._add_and_norm(hidden, change, layer.output_norm)
        return hidden

    def _place_table(self, weights: Weights) -> Tensor:
        """[positions, token types, hidden size]"""
        positions = weights.tensor("embeddings.position_embeddings.weight").float()
        types = weights.tensor("embeddings.token_type_embeddings.weight").float()[:2]
        return positions[:, None] + types

    def _attention_reach(self, weights: Weights, most_tokens: int) -> AttentionWindow:
        return EVERYWHERE

    def _add_and_norm(self, hidden: Tensor, change: Tensor, norm: _Norm) -> None:
        self._kernels.layer_norm(change, norm.weight, norm.bias, self._eps, hidden, hidden)

    def _place(self, segments: Segments) -> Tensor:
        """Each token's row in the table of summed position and type embeddings."""
        first = segments.firsts
        positions = segments.positions
        types = positions >= segments.type_starts.repeat_interleave(segments.starts.diff())
        if self._pad is not None:
            real = segments.tokens != self._pad
            seen = real.cumsum(0)
            positions = (seen - seen[first] + real[first]) * real + self._pad
        return (positions * self._types + types * (self._types > 1)).int()


class Roberta(Bert):
    classifier = ("classifier.dense", "classifier.out_proj")
    prefix = "roberta."
    counts_from_pad = True

"""BERT and its RoBERTa relatives, on segments that lie end to end with no padding."""

import time
from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels.interface import Activation, Heads, Kernels, Matrix
from .checkpoint import Checkpoint, ModelError


@dataclass(frozen=True)
class Family:
    prefix: str  # of the tensors' names, in a checkpoint that has a head
    classifier: tuple[str, str]  # a cross-encoder's two dense layers
    counts_from_pad: bool  # positions start after the pad id, and pad tokens take that id


_BERT = Family("bert.", ("bert.pooler.dense", "classifier"), counts_from_pad=False)
_ROBERTA = Family("roberta.", ("classifier.dense", "classifier.out_proj"), counts_from_pad=True)
_FAMILIES = {"bert": _BERT, "roberta": _ROBERTA, "xlm-roberta": _ROBERTA, "camembert": _ROBERTA}
_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
}


def family_of(checkpoint: Checkpoint) -> Family:
    """Refuses any variant that `Encoder` would compute wrongly."""
    config = checkpoint.raw_config
    for key, default, supported in (
        ("model_type", None, list(_FAMILIES)),
        ("hidden_act", "gelu", list(_ACTIVATIONS)),
        ("position_embedding_type", "absolute", ["absolute"]),
        ("is_decoder", False, [False]),
    ):
        if (value := config.get(key, default)) not in supported:
            raise ModelError(
                f"encoder {checkpoint.name!r} has {key} {value!r}; supported: "
                + ", ".join(map(str, supported))
            )
    return _FAMILIES[config["model_type"]]


def most_tokens(checkpoint: Checkpoint) -> int:
    """How long a segment the model has positions for."""
    config = checkpoint.config
    unused = config.pad_token_id + 1 if family_of(checkpoint).counts_from_pad else 0
    return config.max_position_embeddings - unused


@dataclass(frozen=True)
class Segments:
    """A batch, as int32 tensors on the host."""

    tokens: Tensor
    starts: Tensor  # [segments + 1]
    type_starts: Tensor  # [segments] the offset from which a segment's tokens have type 1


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
    def __init__(self, checkpoint: Checkpoint, kernels: Kernels) -> None:
        prefix = family_of(checkpoint).prefix
        self._prefix = prefix if f"{prefix}embeddings.word_embeddings.weight" in checkpoint else ""
        self._checkpoint = checkpoint
        self._kernels = kernels

    def tensor(self, name: str) -> Tensor:
        return self._checkpoint.tensor(self._prefix + name)

    def matrix(self, *names: str) -> Matrix:
        weight, bias = (
            torch.cat([self.tensor(f"{name}.{part}") for name in names])
            for part in ("weight", "bias")
        )
        return self._kernels.pack(weight, bias)

    def norm(self, name: str) -> _Norm:
        name += ".LayerNorm."
        from_tensorflow = f"{self._prefix}{name}gamma" in self._checkpoint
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


class Encoder:
    """Runs one batch at a time, of at most `capacity_tokens`."""

    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, capacity_tokens: int) -> None:
        weights, config = _Weights(checkpoint, kernels), checkpoint.config
        width, heads = config.hidden_size, config.num_attention_heads
        self.progress_at = 0.0  # when a layer last began: a long pass is not a stalled one
        self._kernels = kernels
        self._heads = Heads(heads, heads, width // heads)
        self._activation = _ACTIVATIONS[config.hidden_act]
        self._eps = config.layer_norm_eps
        self._pad = config.pad_token_id if family_of(checkpoint).counts_from_pad else None

        self._words = kernels.pack(weights.tensor("embeddings.word_embeddings.weight"))
        positions = weights.tensor("embeddings.position_embeddings.weight").float()
        types = weights.tensor("embeddings.token_type_embeddings.weight").float()[:2]
        self._types = len(types)
        self._places = kernels.pack((positions[:, None] + types).flatten(0, 1))
        self._embedding_norm = weights.norm("embeddings")
        self._layers = [weights.layer(index) for index in range(config.num_hidden_layers)]

        self._buffers = [
            torch.empty(capacity_tokens, columns, dtype=kernels.dtype, device=kernels.device)
            for columns in (width, width, width, 3 * width, config.intermediate_size)
        ]

    def forward(self, segments: Segments, first_only: bool = False) -> Tensor:
        """The last hidden states, valid until the next call: of every token, or each first one."""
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

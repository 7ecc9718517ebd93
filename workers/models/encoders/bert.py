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
    """A LayerNorm's weights, in float32."""

    weight: Tensor
    bias: Tensor


@dataclass(frozen=True)
class _Layer:
    """One layer's weights, in the order in which they are used."""

    qkv: Matrix
    attention_output: Matrix
    attention_norm: _Norm
    up: Matrix
    down: Matrix
    output_norm: _Norm


class Weights:
    """Reads a BERT checkpoint's tensors, with or without the prefix that a head adds."""

    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, prefix: str) -> None:
        self._files = files = SafetensorsFiles(checkpoint)
        self._prefix = prefix if f"{prefix}embeddings.word_embeddings.weight" in files else ""
        self._kernels = kernels

    def tensor(self, name: str) -> Tensor:
        """Return a copy of a tensor, since a mapped one would follow later edits of its file."""
        return self._files.tensor(self._prefix + name).clone()

    def matrix(self, *names: str) -> Matrix:
        """Return the named linear layers, with their biases, fused into one packed matrix."""
        weight, bias = (
            torch.cat([self.tensor(f"{name}.{part}") for name in names])
            for part in ("weight", "bias")
        )
        return self._kernels.pack(weight, bias)

    def norm(self, name: str) -> _Norm:
        """Return the LayerNorm of the module `name`, in float32."""
        name += ".LayerNorm."
        from_tensorflow = f"{self._prefix}{name}gamma" in self._files
        parts = ("gamma", "beta") if from_tensorflow else ("weight", "bias")
        device = self._kernels.device
        return _Norm(
            *(self.tensor(name + part).to(device, torch.float32, copy=True) for part in parts)
        )

    def layer(self, index: int, attention: tuple[str, ...]) -> _Layer:
        prefix = f"encoder.layer.{index}"
        *qkv, attention_output, norm = (f"{prefix}.{name}" for name in attention)
        return _Layer(
            qkv=self.matrix(*qkv),
            attention_output=self.matrix(attention_output),
            attention_norm=self.norm(norm),
            up=self.matrix(f"{prefix}.intermediate.dense"),
            down=self.matrix(f"{prefix}.output.dense"),
            output_norm=self.norm(f"{prefix}.output"),
        )


class Bert(Encoder):
    """BERT: learned positions and token types, and a LayerNorm after each residual sum."""

    classifier = ("bert.pooler.dense", "classifier")
    prefix = "bert."  # precedes the tensors' names in a checkpoint that has a head
    # Whether positions start after the pad id, and pad tokens take that id as their position.
    positions_follow_pad_id = False
    # The names of a layer's query, key, value and output projections, and then of the module that
    # holds the attention's norm.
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
        hidden_size = config.hidden_size
        heads = config.num_attention_heads
        self._kernels = kernels
        self._heads = Heads(heads, heads, hidden_size // heads)
        self._activation = _ACTIVATIONS[config.hidden_act]
        self._eps = config.layer_norm_eps
        self._pad = config.pad_token_id if self.positions_follow_pad_id else None

        self._word_embeddings = kernels.pack(weights.tensor("embeddings.word_embeddings.weight"))
        position_types = self._position_type_table(weights)
        self._type_count = position_types.shape[1]
        self._position_types = kernels.pack(position_types.flatten(0, 1))
        self._window = self._attention_window(weights, self.max_positions(checkpoint))
        self._embedding_norm = weights.norm("embeddings")
        self._layers = [
            weights.layer(index, self.attention) for index in range(config.num_hidden_layers)
        ]

        # Activations, in the order in which `forward` unpacks them.
        self._buffers = [
            torch.empty(capacity_tokens, columns, dtype=kernels.dtype, device=kernels.device)
            for columns in (
                hidden_size,
                hidden_size,
                hidden_size,
                3 * hidden_size,
                config.intermediate_size,
            )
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
        modules = [
            f"{prefix}embeddings.LayerNorm",
            *(layer + module for layer in layers for module in in_layer),
        ]
        read = {f"{module}.{part}" for module in modules for part in ("weight", "bias")}
        read |= {f"{prefix}{table}.weight" for table in cls.tables}
        unread = [name for name in stored - read if name.startswith(layers)]
        refuse_mismatch(checkpoint, read - stored, unread)

    @classmethod
    def max_positions(cls, checkpoint: Checkpoint) -> int:
        config = checkpoint.config
        unused = config.pad_token_id + 1 if cls.positions_follow_pad_id else 0
        return config.max_position_embeddings - unused

    def forward(self, segments: Segments, first_only: bool = False) -> Tensor:
        kernels = self._kernels
        heads = self._heads
        tokens = segments.tokens.to(kernels.device)
        position_types = self._position_type_rows(segments).to(kernels.device)
        starts = segments.starts.to(kernels.device)
        # Each is [tokens, hidden size], but qkv is 3 times as wide and inner has the MLP's size.
        hidden, attended, update, qkv, inner = (buffer[: len(tokens)] for buffer in self._buffers)
        kernels.embed(tokens, self._word_embeddings, 1.0, hidden)
        kernels.embed(position_types, self._position_types, 1.0, update)
        self._add_and_norm(hidden, update, self._embedding_norm)
        for layer in self._layers:
            self.progress_at = time.monotonic()
            kernels.linear(hidden, layer.qkv, qkv)
            kernels.segment_attention(qkv, heads, heads.size**-0.5, starts, attended, self._window)
            if first_only and layer is self._layers[-1]:
                # No later attention reads the other tokens, so only the first ones go on.
                hidden = hidden[starts[:-1]]
                attended = attended[starts[:-1]]
                update = update[: len(hidden)]
                inner = inner[: len(hidden)]
            kernels.linear(attended, layer.attention_output, update)
            self._add_and_norm(hidden, update, layer.attention_norm)
            kernels.linear(hidden, layer.up, inner)
            kernels.activate(inner, self._activation, inner)
            kernels.linear(inner, layer.down, update)
            self._add_and_norm(hidden, update, layer.output_norm)
        return hidden

    def _position_type_table(self, weights: Weights) -> Tensor:
        """Return each position's embedding plus each type's: `[positions, types, hidden size]`."""
        positions = weights.tensor("embeddings.position_embeddings.weight").float()
        types = weights.tensor("embeddings.token_type_embeddings.weight").float()[:2]
        return positions[:, None] + types

    def _attention_window(self, weights: Weights, max_positions: int) -> AttentionWindow:
        return EVERYWHERE

    def _add_and_norm(self, hidden: Tensor, update: Tensor, norm: _Norm) -> None:
        """Set `hidden` to the LayerNorm of `hidden + update`."""
        self._kernels.layer_norm(update, norm.weight, norm.bias, self._eps, hidden, hidden)

    def _position_type_rows(self, segments: Segments) -> Tensor:
        """Return each token's row in the table of summed position and type embeddings."""
        first = segments.segment_start_of_token
        positions = segments.positions
        types = positions >= segments.type_starts.repeat_interleave(segments.starts.diff())
        if self._pad is not None:
            # Count only the tokens that are not padding, from 1 in each segment.
            is_text = segments.tokens != self._pad
            seen = is_text.cumsum(0)
            counted = seen - seen[first] + is_text[first]
            positions = counted.where(is_text, 0) + self._pad
        if self._type_count == 1:
            return positions.int()
        return (positions * self._type_count + types).int()


class Roberta(Bert):
    """RoBERTa, XLM-RoBERTa and CamemBERT, which differ from BERT in names and positions."""

    classifier = ("classifier.dense", "classifier.out_proj")
    prefix = "roberta."
    positions_follow_pad_id = True

"""BERT, and its relatives RoBERTa and DistilBERT."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from ....kernels.interface import EVERYWHERE, AttentionWindow, Heads, Kernels
from ....kernels.linear import Activation, Matrix
from ..checkpoint import Checkpoint, ModelError
from ..loading.safetensors import SafetensorsFiles, tensor_names
from ..tensor_names import refuse_mismatch
from .base import ClassifierSpec, Encoder, HeadLayer, Segments, require

ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
}
# Launching takes much of the time of one short input on the CPU, so the pass for each length up to
# this one is recorded.
_RECORDED_TOKENS = 128


@dataclass(frozen=True)
class Norm:
    """A LayerNorm's weights, in float32."""

    weight: Tensor
    bias: Tensor


@dataclass(frozen=True)
class _Layer:
    """One layer's weights, in the order in which they are used."""

    qkv: Matrix
    attention_output: Matrix
    attention_norm: Norm
    up: Matrix
    down: Matrix
    output_norm: Norm


class TensorReader:
    """Reads a BERT checkpoint's tensors, with or without the prefix that a head adds."""

    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, prefix: str) -> None:
        self._files = files = SafetensorsFiles(checkpoint)
        self._prefix = stored_prefix(files.files, prefix)
        self._kernels = kernels

    def tensor(self, name: str) -> Tensor:
        """Return a copy of a tensor, since a mapped one would follow later edits of its file."""
        return self._files.tensor(self._prefix + name).clone()

    def matrix(self, *names: str, has_bias: bool = True) -> Matrix:
        """Return the named linear layers, with their biases, fused into one packed matrix."""

        def fused(part: str) -> Tensor:
            return torch.cat([self.tensor(f"{name}.{part}") for name in names])

        return self._kernels.pack(fused("weight"), fused("bias") if has_bias else None)

    def norm(self, name: str, has_bias: bool = True) -> Norm:
        """Return the LayerNorm `name`, in float32."""
        from_tensorflow = f"{self._prefix}{name}.gamma" in self._files
        scale, shift = ("gamma", "beta") if from_tensorflow else ("weight", "bias")
        weight = self.tensor(f"{name}.{scale}")
        bias = self.tensor(f"{name}.{shift}") if has_bias else torch.zeros_like(weight)
        return Norm(*(each.to(self._kernels.device, torch.float32) for each in (weight, bias)))

    def layer(self, prefix: str, modules: tuple[str, ...]) -> _Layer:
        *qkv, attention_output, attention_norm, up, down, output_norm = (
            f"{prefix}.{name}" for name in modules
        )
        return _Layer(
            qkv=self.matrix(*qkv),
            attention_output=self.matrix(attention_output),
            attention_norm=self.norm(attention_norm),
            up=self.matrix(up),
            down=self.matrix(down),
            output_norm=self.norm(output_norm),
        )


def stored_prefix(names: Collection[str], prefix: str) -> str:
    """Return `prefix` if the encoder's tensors have it, as they do beside a head, or else ""."""
    return prefix if any(name.startswith(f"{prefix}embeddings.") for name in names) else ""


def refuse_quantised(checkpoint: Checkpoint) -> None:
    if quantisation := checkpoint.quantisation:
        raise ModelError(
            f"encoder {checkpoint.name!r} is quantised with {quantisation.method}; "
            f"{checkpoint.raw_config['model_type']} needs weights that are not quantised"
        )


class Bert(Encoder):
    """BERT: learned positions and token types, and a LayerNorm after each residual sum."""

    sequence_head = (HeadLayer("bert.pooler.dense", "Tanh"), HeadLayer("classifier"))
    prefix = "bert."  # precedes the tensors' names in a checkpoint that has a head
    # Whether positions start after the pad id, and pad tokens take that id as their position.
    positions_follow_pad_id = False
    layers = "encoder.layer"
    # The names of a layer's query, key, value and output projections, and then of the norm.
    attention: tuple[str, ...] = (
        "attention.self.query",
        "attention.self.key",
        "attention.self.value",
        "attention.output.dense",
        "attention.output.LayerNorm",
    )
    mlp = ("intermediate.dense", "output.dense", "output.LayerNorm")
    tables: tuple[str, ...] = (
        "embeddings.word_embeddings",
        "embeddings.position_embeddings",
        "embeddings.token_type_embeddings",
    )

    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, capacity_tokens: int) -> None:
        weights = TensorReader(checkpoint, kernels, self.prefix)
        config = checkpoint.config
        hidden_size = config.hidden_size
        heads = config.num_attention_heads
        self._kernels = kernels
        self._heads = Heads(heads, heads, hidden_size // heads)
        activation, inner_size, self._eps = self._mlp_settings(config)
        self._activation = ACTIVATIONS[activation]
        self._pad = config.pad_token_id if self.positions_follow_pad_id else None

        self._word_embeddings = kernels.pack(weights.tensor("embeddings.word_embeddings.weight"))
        position_types = self._position_type_table(weights)
        self._type_count = position_types.shape[1]
        self._position_types = kernels.pack(position_types.flatten(0, 1))
        self._window = self._attention_window(weights, self.max_positions(checkpoint))
        self._embedding_norm = weights.norm("embeddings.LayerNorm")
        self._layers = [
            weights.layer(f"{self.layers}.{index}", self.attention + self.mlp)
            for index in range(config.num_hidden_layers)
        ]

        # Activations, in the order in which `_run_layers` unpacks them.
        self._buffers = [
            torch.empty(capacity_tokens, columns, dtype=kernels.dtype, device=kernels.device)
            for columns in (
                hidden_size,
                hidden_size,
                hidden_size,
                3 * hidden_size,
                inner_size,
            )
        ]
        self._recordings: dict[tuple[int, bool], Callable[[], None]] = {}

    @classmethod
    def check(cls, checkpoint: Checkpoint) -> None:
        require(checkpoint, "hidden_act", "gelu", list(ACTIVATIONS))
        require(checkpoint, "position_embedding_type", "absolute", ["absolute"])
        require(checkpoint, "is_decoder", False, [False])
        refuse_quantised(checkpoint)

    @classmethod
    def check_tensor_names(cls, checkpoint: Checkpoint) -> None:
        stored = {
            name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("Norm.beta", "Norm.bias")
            for name in tensor_names(checkpoint)
        }
        prefix = stored_prefix(stored, cls.prefix)
        count = checkpoint.config.num_hidden_layers
        layers = tuple(f"{prefix}{cls.layers}.{index}." for index in range(count))
        modules = [
            f"{prefix}embeddings.LayerNorm",
            *(layer + module for layer in layers for module in cls.attention + cls.mlp),
        ]
        read = {f"{module}.{part}" for module in modules for part in ("weight", "bias")}
        read |= {f"{prefix}{table}.weight" for table in cls.tables}
        unread = [name for name in stored - read if name.startswith(layers)]
        refuse_mismatch(checkpoint, read - stored, unread)

    @classmethod
    def classifier(cls, checkpoint: Checkpoint, per_token: bool) -> ClassifierSpec:
        return ClassifierSpec((HeadLayer("classifier"),) if per_token else cls.sequence_head)

    @classmethod
    def max_positions(cls, checkpoint: Checkpoint) -> int:
        config = checkpoint.config
        unused = config.pad_token_id + 1 if cls.positions_follow_pad_id else 0
        return config.max_position_embeddings - unused

    def forward(self, segments: Segments, first_only: bool = False) -> Tensor:
        kernels = self._kernels
        tokens = segments.tokens.to(kernels.device)
        position_types = self._position_type_rows(segments).to(kernels.device)
        starts = segments.starts.to(kernels.device)
        count = len(tokens)
        hidden, update = (self._buffers[index][:count] for index in (0, 2))
        kernels.embed(tokens, self._word_embeddings, 1.0, hidden)
        kernels.embed(position_types, self._position_types, 1.0, update)
        if kernels.name != "cpu" or len(starts) > 2 or count > _RECORDED_TOKENS:
            return self._run_layers(count, starts, first_only)
        if (count, first_only) not in self._recordings:

            def launches() -> None:
                self._run_layers(count, starts.clone(), first_only)

            self._recordings[count, first_only] = kernels.record(launches)
        self._recordings[count, first_only]()
        return hidden[:1] if first_only else hidden

    def _run_layers(self, tokens: int, starts: Tensor, first_only: bool) -> Tensor:
        """Run the layers on the embeddings. For one segment, this only launches kernels."""
        kernels = self._kernels
        heads = self._heads
        # Each is [tokens, hidden size], but qkv is 3 times as wide and inner has the MLP's size.
        hidden, attended, update, qkv, inner = (buffer[:tokens] for buffer in self._buffers)
        self._add_and_norm(hidden, update, self._embedding_norm)
        for layer in self._layers:
            self.progress_at = time.monotonic()
            kernels.linear(hidden, layer.qkv, qkv)
            kernels.segment_attention(qkv, heads, heads.size**-0.5, starts, attended, self._window)
            if first_only and layer is self._layers[-1]:
                # No later attention reads the other tokens, so only the first ones go on.
                firsts = starts[:-1] if len(starts) > 2 else slice(1)
                hidden = hidden[firsts]
                attended = attended[firsts]
                update = update[: len(hidden)]
                inner = inner[: len(hidden)]
            kernels.linear(attended, layer.attention_output, update)
            self._add_and_norm(hidden, update, layer.attention_norm)
            kernels.linear(hidden, layer.up, inner)
            kernels.activate(inner, self._activation, inner)
            kernels.linear(inner, layer.down, update)
            self._add_and_norm(hidden, update, layer.output_norm)
        return hidden

    def _mlp_settings(self, config: PreTrainedConfig) -> tuple[str, int, float]:
        """Return the MLP's activation and inner size, and the epsilon of the norms."""
        return config.hidden_act, config.intermediate_size, config.layer_norm_eps

    def _position_type_table(self, weights: TensorReader) -> Tensor:
        """Return each position's embedding plus each type's: `[positions, types, hidden size]`."""
        positions = weights.tensor("embeddings.position_embeddings.weight").float()
        if "embeddings.token_type_embeddings" not in self.tables:
            return positions[:, None]
        types = weights.tensor("embeddings.token_type_embeddings.weight").float()[:2]
        return positions[:, None] + types

    def _attention_window(self, weights: TensorReader, max_positions: int) -> AttentionWindow:
        return EVERYWHERE

    def _add_and_norm(self, hidden: Tensor, update: Tensor, norm: Norm) -> None:
        """Set `hidden` to the LayerNorm of `hidden + update`."""
        self._kernels.layer_norm(update, norm.weight, norm.bias, self._eps, hidden, hidden)

    def _position_type_rows(self, segments: Segments) -> Tensor:
        """Return each token's row in the table of summed position and type embeddings."""
        positions = segments.positions
        types = positions >= segments.type_starts.repeat_interleave(segments.starts.diff())
        if self._pad is not None:
            # Count only the tokens that are not padding, from 1 in each segment.
            first = segments.segment_start_of_token
            is_text = segments.tokens != self._pad
            seen = is_text.cumsum(0)
            counted = seen - seen[first] + is_text[first]
            positions = counted.where(is_text, 0) + self._pad
        if self._type_count == 1:
            return positions.int()
        return (positions * self._type_count + types).int()


class Roberta(Bert):
    """RoBERTa, XLM-RoBERTa and CamemBERT, which differ from BERT in names and positions."""

    sequence_head = (HeadLayer("classifier.dense", "Tanh"), HeadLayer("classifier.out_proj"))
    prefix = "roberta."
    positions_follow_pad_id = True


class DistilBert(Bert):
    """DistilBERT, which is BERT with other names and no token types."""

    sequence_head = (HeadLayer("pre_classifier", "ReLU"), HeadLayer("classifier"))
    prefix = "distilbert."
    layers = "transformer.layer"
    attention = (*(f"attention.{name}_lin" for name in ("q", "k", "v", "out")), "sa_layer_norm")
    mlp = ("ffn.lin1", "ffn.lin2", "output_layer_norm")
    tables = Bert.tables[:2]

    @classmethod
    def check(cls, checkpoint: Checkpoint) -> None:
        require(checkpoint, "activation", "gelu", list(ACTIVATIONS))
        refuse_quantised(checkpoint)

    def _mlp_settings(self, config: PreTrainedConfig) -> tuple[str, int, float]:
        return config.activation, config.hidden_dim, 1e-12  # the config has no epsilon

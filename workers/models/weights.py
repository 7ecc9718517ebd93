"""Reads a decoder's weights one matrix at a time, so that two copies are never held."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from ...kernels.interface import HeadNorms, Kernels, LoraBank, Matrix
from .checkpoint import Checkpoint, ModelError
from .families import ModelSpec


@dataclass(frozen=True)
class Projection:
    """The checkpoint's linear layers that share an input, fused into one matrix."""

    matrix: Matrix
    columns: dict[str, slice]  # of the output, by name within the layer, as "self_attn.q_proj"
    banks: dict[str, LoraBank] = field(default_factory=dict)  # by the same names


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Projection
    head_norms: HeadNorms | None
    attention_output: Projection
    attention_output_norm: Tensor | None
    mlp_norm: Tensor
    gate_up: Projection
    down: Projection
    mlp_output_norm: Tensor | None

    @property
    def projections(self) -> tuple[Projection, ...]:
        return self.qkv, self.attention_output, self.gate_up, self.down


@dataclass(frozen=True)
class Weights:
    embedding: Matrix
    layers: tuple[Layer, ...]
    final_norm: Tensor
    output: Matrix


def load_weights(checkpoint: Checkpoint, description: ModelSpec, kernels: Kernels) -> Weights:
    reader = _Reader(checkpoint, description, kernels)
    embedding = reader.table("embed_tokens.weight")
    indices = tqdm(
        range(len(description.windows)), f"Loading {checkpoint.name}", unit="layer", mininterval=1
    )
    return Weights(
        embedding=embedding,
        layers=tuple(reader.layer(f"layers.{index}.") for index in indices),
        final_norm=reader.norm("norm"),
        output=embedding if description.tied else reader.table("lm_head.weight"),
    )


class _Reader:
    def __init__(self, checkpoint: Checkpoint, description: ModelSpec, kernels: Kernels) -> None:
        self.checkpoint, self.description, self.kernels = checkpoint, description, kernels
        self.prefix = self._full_name("embed_tokens.weight").removesuffix("embed_tokens.weight")

    def table(self, ending: str) -> Matrix:
        """Cut or padded to the description's vocabulary: a draft model takes its target's."""
        weight = self.checkpoint.tensor(self._full_name(ending))[: self.description.vocabulary]
        missing = self.description.vocabulary - len(weight)
        return self.kernels.pack(F.pad(weight, (0, 0, 0, missing)) if missing else weight)

    def norm(self, name: str, size: int | None = None) -> Tensor:
        weight = self._tensor(f"{name}.weight", size or self.description.width)
        return (weight.float() + self.description.family.norm_offset).to(self.kernels.device)

    def layer(self, at: str) -> Layer:
        model, heads = self.description, self.description.heads
        width, mlp = model.width, model.mlp_width
        queries, kv = heads.queries * heads.size, heads.kv * heads.size
        head_norms = attention_output_norm = mlp_output_norm = None
        if model.family.head_norms:
            query, key = (self.norm(f"{at}self_attn.{x}_norm", heads.size) for x in "qk")
            head_norms = HeadNorms(query, key, model.norm_eps)
        mlp_norm = self.norm(f"{at}post_attention_layernorm")
        if model.family.output_norms:
            attention_output_norm = mlp_norm
            mlp_norm = self.norm(f"{at}pre_feedforward_layernorm")
            mlp_output_norm = self.norm(f"{at}post_feedforward_layernorm")
        return Layer(
            attention_norm=self.norm(f"{at}input_layernorm"),
            qkv=self._projection(at, "self_attn", width, q_proj=queries, k_proj=kv, v_proj=kv),
            head_norms=head_norms,
            attention_output=self._projection(at, "self_attn", queries, o_proj=width),
            attention_output_norm=attention_output_norm,
            mlp_norm=mlp_norm,
            gate_up=self._projection(at, "mlp", width, gate_proj=mlp, up_proj=mlp),
            down=self._projection(at, "mlp", mlp, down_proj=width),
            mlp_output_norm=mlp_output_norm,
        )

    def _projection(self, at: str, module: str, inputs: int, **outputs: int) -> Projection:
        weights, biases, columns, start = [], [], {}, 0
        for part, count in outputs.items():
            name = f"{module}.{part}"
            weights.append(self._tensor(f"{at}{name}.weight", count, inputs))
            if f"{self.prefix}{at}{name}.bias" in self.checkpoint:
                biases.append(self._tensor(f"{at}{name}.bias", count))
            columns[name] = slice(start, start + count)
            start += count
        matrix = self.kernels.pack(torch.cat(weights), torch.cat(biases) if biases else None)
        return Projection(matrix, columns)

    def _tensor(self, name: str, *shape: int) -> Tensor:
        tensor = self.checkpoint.tensor(self.prefix + name)
        if tensor.shape != shape:
            raise ModelError(
                f"model {self.checkpoint.name!r}: {self.prefix}{name} has the shape "
                f"{tuple(tensor.shape)}, but its config implies {shape}"
            )
        return tensor

    def _full_name(self, ending: str) -> str:
        return next((name for name in self.checkpoint.files if name.endswith(ending)), ending)

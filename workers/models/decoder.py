"""The forward pass of every family, over flat, unpadded tokens."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels.interface import Kernels, Pages
from .families import ModelSpec
from .layout import CacheLayout
from .weights import Projection, Weights


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    pages: tuple[Pages, ...]  # one for each cache group
    adapters: Tensor | None = None  # [tokens] LoRA slot, or -1


class Decoder:
    """Activations live in buffers that never move, so that `run_layers` can be recorded."""

    def __init__(
        self, model: ModelSpec, weights: Weights, kernels: Kernels, step_tokens: int
    ) -> None:
        self.model, self.weights, self.kernels = model, weights, kernels
        self.layout = CacheLayout.of(model.windows)
        tables = {r: r.table(model.context_tokens).to(kernels.device) for r in set(model.rotaries)}
        self._rotaries = [tables[rotary] for rotary in model.rotaries]
        heads = model.heads
        self.residual, self.hidden, self._qkv, self._mixed, self._gate_up = (
            torch.zeros(step_tokens, width, dtype=kernels.dtype, device=kernels.device)
            for width in (
                model.width,
                model.width,
                (heads.queries + 2 * heads.kv) * heads.size,
                heads.queries * heads.size,
                2 * model.mlp_width,
            )
        )

    def block_bytes(self, block_size: int) -> int:
        values = self.layout.depth * 2 * block_size * self.model.heads.kv * self.model.heads.size
        return values * self.kernels.cache_dtype.itemsize

    def allocate_cache(self, blocks: int, block_size: int) -> Tensor:
        return self.kernels.allocate_cache(self.layout.depth, blocks, block_size, self.model.heads)

    def embed(self, tokens: Tensor) -> None:
        """Fill the first rows of `residual`."""
        scale = self.model.width**0.5 if self.model.family.scales_embeddings else 1.0
        self.kernels.embed(tokens, self.weights.embedding, scale, self.residual[: len(tokens)])

    def run_layers(self, batch: Batch, cache: Tensor) -> None:
        """Take the embeddings in `residual` to normed final states in `hidden`."""
        kernels, model, heads, eps = self.kernels, self.model, self.model.heads, self.model.norm_eps
        buffers = self.residual, self.hidden, self._qkv, self._mixed, self._gate_up
        residual, x, qkv, mixed, gate_up = (buffer[: len(batch.tokens)] for buffer in buffers)
        queries = qkv[:, : heads.queries * heads.size]
        gate, up = gate_up.chunk(2, 1)
        levels, layers = cache.unbind(), self.weights.layers
        next_norms = [layer.attention_norm for layer in layers[1:]] + [self.weights.final_norm]

        kernels.rms_norm(residual, layers[0].attention_norm, eps, x)
        for layer, rotary, (group, level), next_norm in zip(
            layers, self._rotaries, self.layout.places, next_norms, strict=True
        ):
            pages, kv = batch.pages[group], levels[level]
            self._project(x, layer.qkv, batch, qkv)
            kernels.rotate_and_store(
                qkv, heads, batch.positions, rotary, kv, pages, layer.head_norms
            )
            kernels.paged_attention(queries, heads, model.attention_scale, kv, pages, mixed)
            self._project(mixed, layer.attention_output, batch, x)
            if layer.attention_output_norm is not None:
                kernels.rms_norm(x, layer.attention_output_norm, eps, x)
            kernels.rms_norm(x, layer.mlp_norm, eps, x, residual)

            self._project(x, layer.gate_up, batch, gate_up)
            kernels.activate(gate, model.activation, gate, up)
            self._project(gate, layer.down, batch, x)
            if layer.mlp_output_norm is not None:
                kernels.rms_norm(x, layer.mlp_output_norm, eps, x)
            kernels.rms_norm(x, next_norm, eps, x, residual)

    def logits(self, states: Tensor, out: Tensor) -> None:
        self.kernels.linear(states, self.weights.output, out)

    def _project(self, x: Tensor, projection: Projection, batch: Batch, out: Tensor) -> None:
        self.kernels.linear(x, projection.matrix, out)
        if batch.adapters is not None:
            for name, bank in projection.banks.items():
                self.kernels.add_lora(x, bank, batch.adapters, out[:, projection.columns[name]])

"""The modules that several kinds of head share."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ....kernels.exchange import Rank
from ....kernels.interface import HeadNorms, Heads, Rotation
from ..checkpoint import ModelError
from ..layers.base import Forward, Module, Shapes, Workspace
from ..layers.embeddings import VocabularyShard
from ..layers.linear import Linear
from ..layers.mixers.attention import Attention
from ..layers.mixers.latent import LatentAttention
from ..layers.norm import RmsNorm
from ..layers.rotary import Rotary
from ..loading.source import OUTPUT_LAYER, WeightSource
from .base import HeadForward

INPUT_TABLE = "embed_tokens"
OFFSETS = "d2t"  # for each token of a reduced vocabulary, its id in the target's less its own
_KV_PROJECTIONS = ("k_proj", "v_proj", "kv_a_proj_with_mqa")


def linear(name: str, inputs: int, outputs: int) -> Linear:
    """Describe one linear layer by its whole name, which need not lie inside another module."""
    layer = Linear("", inputs)
    layer.outputs = {name: outputs}
    return layer


@dataclass
class DraftVocabulary(Module):
    """A head's embeddings and output layer. It uses the target's for any that it lacks."""

    size: int  # of the target's logits
    hidden_size: int
    own_input: bool = False
    own_outputs: int = 0  # the rows of its own output layer, if it has one
    reduced: bool = False  # whether those rows are a selection of the target's tokens

    @property
    def width(self) -> int:
        """The number of logits that `project` writes."""
        return self.own_outputs or self.size

    def weight_shapes(self) -> Shapes:
        shapes: Shapes = {}
        if self.own_input:
            shapes[f"{INPUT_TABLE}.weight"] = (self.size, self.hidden_size)
        if self.own_outputs:
            shapes[f"{OUTPUT_LAYER}.weight"] = (self.own_outputs, self.hidden_size)
        if self.reduced:
            shapes[OFFSETS] = (self.own_outputs,)
        return shapes

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        if self.own_input:
            self._input_shard = shard = VocabularyShard(self.size, workspace)
            self._input = source.table(INPUT_TABLE, shard.token_ids, self.hidden_size)
        if self.own_outputs:
            self._output_shard = shard = VocabularyShard(self.own_outputs, workspace)
            self._output = source.table(OUTPUT_LAYER, shard.token_ids, self.hidden_size)
        self._token_ids = ids = torch.arange(self.width, device=workspace.kernels.device)
        if self.reduced:
            ids += source.vector(OFFSETS, self.width).long()
            if ids.min() < 0 or ids.max() >= self.size or len(ids.unique()) < len(ids):
                raise ModelError(
                    f"the head {source.name!r} has a {OFFSETS} that does not give each of its "
                    f"tokens a different id below {self.size}"
                )

    def embed(self, forward: HeadForward, out: Tensor) -> None:
        """Write the batch's embeddings, without the scale that the target may give them."""
        tokens = forward.batch.tokens
        if self.own_input:
            self._input_shard.look_up(tokens, self._input, 1.0, out)
            return
        forward.embeddings.embed(tokens, out)
        if forward.embeddings.scale != 1:
            forward.kernels.add_scaled(out, 1 / forward.embeddings.scale, out)

    def project(self, states: Tensor, forward: HeadForward, out: Tensor | None = None) -> Tensor:
        """Return the logits of the head's own tokens. They go to `out` if it has that width."""
        if out is None or out.shape[1] != self.width:
            out = states.new_empty(len(states), self.width, dtype=torch.float32)
        if self.own_outputs:
            self._output_shard.multiply(states, self._output, out)
        else:
            forward.embeddings.logits(states, out, forward.kernels)
        return out

    def spread(self, logits: Tensor, out: Tensor) -> None:
        """Put each logit at its token's id in the target, on which the sampling noise depends."""
        if self.reduced or self.width != self.size:
            assert logits is not out
            out.fill_(-math.inf).index_copy_(1, self._token_ids, logits)
        elif logits is not out:
            out.copy_(logits)

    def score(self, states: Tensor, forward: HeadForward, out: Tensor) -> None:
        """Write the logits that follow `states`, over the target's vocabulary."""
        self.spread(self.project(states, forward, None if self.reduced else out), out)


@dataclass
class KvWriter(Module):
    """Stores the keys and values of an attention layer, at a fraction of that layer's cost."""

    layer: int
    heads: Heads  # with no queries
    rotary: Rotary | None
    projection: Linear
    key_norm: RmsNorm | None
    latent_norm: RmsNorm | None

    @classmethod
    def of(cls, attention: Attention) -> Self:
        parts = [(*name.rpartition("."), size) for name, size in attention.qkv.outputs.items()]
        outputs = {name: size for _, _, name, size in parts if name in _KV_PROJECTIONS}
        return cls(
            attention.layer,
            replace(attention.heads, queries=0),
            attention.rotary,
            Linear(parts[0][0], attention.qkv.inputs, **outputs),
            attention.head_norms[1] if attention.head_norms else None,
            attention.latent_norm if isinstance(attention, LatentAttention) else None,
        )

    def split(self, rank: Rank) -> None:
        if not self.heads.latent:  # every rank caches the whole latent
            self.projection.keep_heads(rank, *2 * [(self.heads.kv, self.heads.size)])
            self.heads = replace(self.heads, kv=len(rank.shard(self.heads.kv)))

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        super().load(source, workspace)
        self._rotation = self.rotary.rotation(workspace) if self.rotary else Rotation(None)
        self._kv = workspace.scratch("head_kv", self.heads.width)
        norm = self.key_norm
        self._norms = HeadNorms(norm.weight, norm.weight, norm.eps) if norm else None
        if self.latent_norm:
            self._compressed = workspace.scratch("head_latent", self.heads.width)

    def run(self, x: Tensor, forward: Forward) -> None:
        kernels, kv = forward.kernels, self._kv[: len(x)]
        if norm := self.latent_norm:
            # The projection gives the latent and then the rotary key. The cache has them reversed.
            compressed = self._compressed[: len(x)]
            self.projection.run(x, compressed, forward)
            latent, key = compressed.tensor_split([norm.size], 1)
            kernels.add_scaled(key, 1, kv[:, : -norm.size])
            kernels.rms_norm(latent, norm.weight, norm.eps, kv[:, -norm.size :])
        else:
            self.projection.run(x, kv, forward)
        cache, pages = forward.kv(self.layer)
        positions = forward.batch.positions
        kernels.rotate_and_store(
            kv, self.heads, positions, self._rotation, cache, pages, self._norms
        )

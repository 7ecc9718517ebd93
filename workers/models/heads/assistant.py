"""Gemma 4's assistant: narrow layers that have only queries, and attend to the target's own KV."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ....kernels.interface import PagedKV
from ..architectures import gemma4, parts
from ..architectures.config import ModelConfig
from ..checkpoint import ModelError
from ..layers.base import Module, Shapes, Workspace
from ..layers.linear import Linear
from ..layers.mixers.attention import Attention, SharedKvAttention
from ..loading.source import OUTPUT_LAYER, WeightSource
from .base import HeadForward
from .chain import ChainHead
from .formats import HeadConfig
from .parts import INPUT_TABLE, linear

_CENTROIDS = "masked_embedding.centroids"
_ORDERING = "masked_embedding.token_ordering"


@dataclass
class ClusteredOutput(Module):
    """The assistant's output layer. Its tokens may lie in clusters, of which few are scored."""

    table: str
    tokens: int
    hidden_size: int
    clusters: int  # 0 if every token is scored
    scored_clusters: int

    def weight_shapes(self) -> Shapes:
        shapes: Shapes = {f"{self.table}.weight": (self.tokens, self.hidden_size)}
        if self.clusters:
            shapes[f"{_CENTROIDS}.weight"] = (self.clusters, self.hidden_size)
            shapes[_ORDERING] = (self.tokens,)
        return shapes

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        kernels = workspace.kernels
        if not self.clusters:
            self._matrix = source.table(self.table, range(self.tokens), self.hidden_size)
            return
        ordering = source.vector(_ORDERING, self.tokens).long()
        if ordering.min() < 0 or ordering.max() >= self.tokens:
            raise ModelError(
                f"the head {source.name!r} has a {_ORDERING} that is no list of tokens"
            )
        weights = source.dense(self.table, self.tokens, self.hidden_size)[ordering.cpu()]
        self._members = ordering.view(self.clusters, -1)
        self._by_cluster = weights.to(kernels.device, kernels.weight_dtype).view(self.clusters, -1)
        self._matrix = source.matrix({_CENTROIDS: self.clusters}, self.hidden_size)

    def score(self, states: Tensor, forward: HeadForward, out: Tensor) -> None:
        out.fill_(-math.inf)
        if not self.clusters:
            forward.kernels.linear(states, self._matrix, out[:, : self.tokens])
            return
        nearness = out.new_empty(len(states), self.clusters)
        forward.kernels.linear(states, self._matrix, nearness)
        chosen = nearness.topk(self.scored_clusters).indices
        weights = self._by_cluster[chosen].view(len(states), -1, self.hidden_size)
        logits = torch.bmm(weights.to(states.dtype), states[:, :, None])
        out.scatter_(1, self._members[chosen].flatten(1), logits[:, :, 0].float())


@dataclass(kw_only=True)
class Assistant(ChainHead):
    """Every pass asks from the position of the newest token, which has no KV yet."""

    kind = "mtp"
    advances = False

    projection: Linear
    feedback: Linear

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        super().load(source, workspace)
        self._pair = workspace.scratch("head_pair", 2 * self.target_size)
        self._embedded = workspace.scratch("head_embedded", self.target_size)

    def pages_for(self, layer: int, pages: PagedKV) -> PagedKV:
        """See the keys that the newest token will see. The pages end with the token before it."""
        return replace(pages, window=pages.window and max(1, pages.window - 1), lookahead=None)

    def _combine(self, previous: Tensor, forward: HeadForward) -> None:
        pair, embedded = self._pair[: len(previous)], self._embedded[: len(previous)]
        forward.embeddings.embed(forward.batch.tokens, embedded)
        for x, half in zip((embedded, previous), pair.chunk(2, 1), strict=True):
            forward.kernels.add_scaled(x, 1, half)
        self.projection.run(pair, forward.residual, forward)

    def _feed_back(self, forward: HeadForward, out: Tensor) -> None:
        self.feedback.run(forward.hidden, out, forward)


def describe(config: HeadConfig) -> Assistant:
    outer, target = config.checkpoint.config, config.target
    text = outer.get_text_config()
    layer_config = ModelConfig(config.checkpoint.name, text, tied=False)
    config.must_match("hidden size", outer.backbone_hidden_size, target.hidden_size)
    config.must_match("vocabulary", text.vocab_size, config.tokens)
    # A layer reads the KV of the target's last layer of its own type that stores any.
    sources = {cache.window is None: layer for layer, cache in target.caches.items()}
    layers = []
    for index, each in enumerate(text.per_layer_config):
        layer = gemma4.layer(replace(layer_config, text=each), index, text.num_hidden_layers)
        branch = layer.branches[0]
        attention = branch.sublayer
        assert isinstance(attention, Attention)
        source = sources.get(attention.window is None)
        cache = None if source is None else target.caches[source]
        config.must_match("KV cache", attention.cache, cache)
        queries = attention.heads.queries * attention.heads.size
        branch.sublayer = SharedKvAttention.like(
            attention,
            layer=source,
            qkv=Linear(f"layers.{index}.self_attn", text.hidden_size, q_proj=queries),
            head_norms=attention.head_norms[:1],
        )
        layers.append(layer)
    clusters = 0
    if outer.use_ordered_embeddings:
        clusters = config.number("num_centroids", outer.num_centroids, lowest=1)
        layer_config.require("vocab_size % num_centroids", text.vocab_size % clusters, (0,))
    table = OUTPUT_LAYER if config.has(OUTPUT_LAYER) else INPUT_TABLE
    scored = min(clusters, outer.centroid_intermediate_top_k)
    return Assistant(
        layers=tuple(layers),
        final_norm=parts.norm(layer_config, "norm"),
        target_size=target.hidden_size,
        projection=linear("pre_projection", 2 * target.hidden_size, text.hidden_size),
        feedback=linear("post_projection", text.hidden_size, target.hidden_size),
        output=ClusteredOutput(table, text.vocab_size, text.hidden_size, clusters, scored),
    )

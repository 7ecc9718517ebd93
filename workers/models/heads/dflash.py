"""DFlash, which drafts a block of tokens in one pass, and DSpark's additions to it.

Every layer's context KV is a projection of the target's features. The pass feeds the newest token,
the *anchor*, and then masks. Their KV goes to the slots from the anchor's on, which the target's
steps overwrite later.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ....kernels.interface import PagedKV
from ..architectures import parts
from ..layers.base import Module, Shapes, Workspace
from ..layers.linear import Linear
from ..layers.norm import RmsNorm
from ..loading.source import WeightSource
from .base import Head, HeadForward
from .formats import HeadConfig
from .parts import DraftVocabulary, KvWriter, linear

_MARKOV_TABLE = "markov_head.markov_w1"
# Later variants of the head turn these on. Nothing here computes them.
_UNSUPPORTED = (
    "conv_kernel_size",
    "attention_sink_bias",
    "add_swa_attention_sink_bias",
    "attention_value_scale",
    "final_logit_softcapping",
    "input_embedding_scale",
    "output_multiplier",
)


@dataclass
class MarkovBias(Module):
    """DSpark's low-rank bias on a draft's logits, which depends on the token before the draft."""

    vocabulary: int
    projection: Linear
    gate: Linear | None  # reads the slot's state beside the token's embedding

    def weight_shapes(self) -> Shapes:
        shape = (self.vocabulary, self.projection.inputs)
        return super().weight_shapes() | {f"{_MARKOV_TABLE}.weight": shape}

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        super().load(source, workspace)
        self._table = source.table(_MARKOV_TABLE, range(self.vocabulary), self.projection.inputs)

    def add(self, previous: Tensor, states: Tensor, logits: Tensor, forward: HeadForward) -> Tensor:
        """Add the bias to `logits`. Return `states` beside the embeddings of `previous`."""
        embedded = states.new_empty(len(states), self.projection.inputs)
        forward.kernels.embed(previous, self._table, 1.0, embedded)
        both = torch.cat([states, embedded], 1)
        if self.gate:
            gates = torch.empty_like(embedded)
            self.gate.run(both, gates, forward)
            forward.kernels.gate_heads(gates[:, None], embedded[:, None])
        bias = logits.new_empty(len(logits), self.projection.width)
        self.projection.run(embedded, bias, forward)
        logits[:, : bias.shape[1]] += bias  # the target may have spare tokens after these
        return both


@dataclass(kw_only=True)
class DFlashHead(Head):
    kind = "dflash"
    drafts_in_one_pass = True

    vocabulary: DraftVocabulary
    merge: Linear
    context_norm: RmsNorm
    block_size: int  # the anchor and the masks
    mask_token: int
    # Whether each slot predicts the token after it. If not, each mask predicts its own token.
    sample_from_anchor: bool
    two_way_layers: frozenset[int]  # in these, the tokens of a block all see each other
    markov: MarkovBias | None
    confidence: Linear | None

    def __post_init__(self) -> None:
        self.kv_writers = tuple(map(KvWriter.of, self.attentions))

    @property
    def pass_tokens(self) -> int:
        return self.block_size

    @property
    def max_drafts(self) -> int:
        return self.block_size if self.sample_from_anchor else self.block_size - 1

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        super().load(source, workspace)
        slots = torch.arange(workspace.step_tokens, dtype=torch.int32) % self.block_size
        self._lookahead = (self.block_size - 1 - slots).to(workspace.kernels.device)

    def pages_for(self, layer: int, pages: PagedKV) -> PagedKV:
        lookahead = self._lookahead[: len(pages.slots)] if layer in self.two_way_layers else None
        return replace(super().pages_for(layer, pages), lookahead=lookahead)

    def pass_input(self, newest: np.ndarray) -> np.ndarray:
        blocks = np.full((len(newest), self.block_size), self.mask_token, np.int32)
        blocks[:, 0] = newest
        return blocks

    def store(self, forward: HeadForward) -> None:
        context = forward.hidden
        self.merge.run(self.tapped[: len(context)], context, forward)
        self.context_norm.run(context, forward)
        for writer in self.kv_writers:
            writer.run(context, forward)

    def run(self, forward: HeadForward) -> None:
        forward.residual_pending = False
        self.vocabulary.embed(forward, forward.residual)
        self._run_layers(forward)

    def score(
        self, depth: int, depths: int, previous: Tensor, forward: HeadForward, out: Tensor
    ) -> Tensor | None:
        rows = len(out)
        if depth == 0:  # one matmul serves all depths, so that the output layer is read once
            first = self.block_size - self.max_drafts
            by_slot = forward.hidden.unflatten(0, (-1, self.block_size)).transpose(0, 1)
            self._states = by_slot[first : first + depths, :rows].flatten(0, 1).contiguous()
            self._logits = self.vocabulary.project(self._states, forward)
        own_rows = slice(depth * rows, (depth + 1) * rows)
        states, logits = self._states[own_rows], self._logits[own_rows]
        if self.markov:
            states = self.markov.add(previous, states, logits, forward)
        self.vocabulary.spread(logits, out)
        if not self.confidence:
            return None
        odds = states.new_empty(rows, 1)
        self.confidence.run(states[:, : self.confidence.inputs], odds, forward)
        return odds[:, 0].sigmoid()


def describe(config: HeadConfig) -> DFlashHead:
    layer_config, target = config.layers, config.target
    size = layer_config.text.hidden_size
    config.refuse(*_UNSUPPORTED)
    config.require("use_aux_hidden_state", True)
    config.require("is_neox_style", True)
    config.require("logit_scale", 1)
    taps = config.taps()
    vocabulary = config.vocabulary()
    layers = config.decoder_layers(head_norms=True)
    if config.is_speculators:
        all_two_way = bool(config.get("sliding_window_non_causal"))
        causal = [bool(each.cache and each.cache.window) and not all_two_way for each in layers]
    else:
        stated = config.get("is_causal", config.get("causal"))
        listed = [kind == "sliding_attention" for kind in layer_config.layer_types()]
        causal = listed if stated is None else [stated] * len(layers)

    usually_from_anchor = config.variant == "dspark" and not config.is_speculators
    markov = confidence = None
    if rank := config.number("markov_rank", 0, lowest=0):
        kind = config.get("markov_head_type", "vanilla")
        layer_config.require("markov_head_type", kind, ("vanilla", "gated"))
        gate = Linear("markov_head", size + rank, gate_proj=rank) if kind == "gated" else None
        projection = linear("markov_head.markov_w2", rank, vocabulary.own_outputs or config.tokens)
        markov = MarkovBias(target.vocabulary, projection, gate)
    if config.get("enable_confidence_head"):
        inputs = size + rank if config.get("confidence_head_with_markov") else size
        confidence = Linear("confidence_head", inputs, proj=1)
    return DFlashHead(
        layers=layers,
        final_norm=parts.norm(layer_config, "norm"),
        target_size=target.hidden_size,
        taps=taps,
        vocabulary=vocabulary,
        merge=linear("fc", len(taps) * target.hidden_size, size),
        context_norm=parts.norm(layer_config, "hidden_norm"),
        block_size=config.number("block_size", lowest=2, highest=64),
        mask_token=config.number("mask_token_id", lowest=0, highest=config.tokens - 1),
        sample_from_anchor=bool(config.get("sample_from_anchor", usually_from_anchor)),
        two_way_layers=frozenset(index for index, each in enumerate(causal) if not each),
        markov=markov,
        confidence=confidence,
    )

"""MPNet: RoBERTa with no token types, and one bias by distance on every layer's scores."""

import math

import torch
from torch import Tensor

from ....kernels.interface import AttentionWindow
from ..checkpoint import Checkpoint
from .base import require
from .bert import Roberta, Weights

_BUCKETS = 16  # on each side of the query
_EXACT = 8  # nearer keys have a bucket each
_FARTHEST = 128  # from here on, all share the last


class Mpnet(Roberta):
    prefix = "mpnet."
    attention = (*(f"attention.attn.{name}" for name in "qkvo"), "attention")
    tables = (*Roberta.tables[:2], "encoder.relative_attention_bias")

    @classmethod
    def check(cls, checkpoint: Checkpoint) -> None:
        super().check(checkpoint)
        require(checkpoint, "relative_attention_num_buckets", 2 * _BUCKETS, [2 * _BUCKETS])
        require(checkpoint, "pad_token_id", 1, [1])

    def _place_table(self, weights: Weights) -> Tensor:
        return weights.tensor("embeddings.position_embeddings.weight").float()[:, None]

    def _attention_reach(self, weights: Weights, most_tokens: int) -> AttentionWindow:
        table = weights.tensor("encoder.relative_attention_bias.weight").float()
        by_distance = table[_buckets(torch.arange(1 - most_tokens, most_tokens))]
        return AttentionWindow(bias=by_distance.T.contiguous().to(self._kernels.device))


def _buckets(ahead: Tensor) -> Tensor:
    """In float32 and in this order, since some distances fall exactly on a bucket's edge."""
    distance = ahead.abs()
    share = (distance.clamp(min=_EXACT) / _EXACT).log() / math.log(_FARTHEST / _EXACT)
    far = (_EXACT + (share * (_BUCKETS - _EXACT)).long()).clamp(max=_BUCKETS - 1)
    return distance.where(distance < _EXACT, far) + _BUCKETS * (ahead > 0)

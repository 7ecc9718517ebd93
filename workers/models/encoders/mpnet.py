"""MPNet: RoBERTa with no token types, and a relative position bias on attention scores."""

import math

import torch
from torch import Tensor

from ....kernels.interface import AttentionWindow
from ..checkpoint import Checkpoint
from .base import require
from .bert import Roberta, TensorReader

_BUCKETS = 16  # on each side of the query
_EXACT = 8  # each distance below this has its own bucket
_FARTHEST = 128  # all distances from this one on share the last bucket


class Mpnet(Roberta):
    """MPNet, whose attention bias depends on the distance from query to key."""

    prefix = "mpnet."
    attention = (*(f"attention.attn.{name}" for name in "qkvo"), "attention.LayerNorm")
    tables = (*Roberta.tables[:2], "encoder.relative_attention_bias")

    @classmethod
    def check(cls, checkpoint: Checkpoint) -> None:
        super().check(checkpoint)
        require(checkpoint, "relative_attention_num_buckets", 2 * _BUCKETS, [2 * _BUCKETS])
        require(checkpoint, "pad_token_id", 1, [1])

    def _attention_window(self, weights: TensorReader, max_positions: int) -> AttentionWindow:
        table = weights.tensor("encoder.relative_attention_bias.weight").float()
        by_distance = table[_buckets(torch.arange(1 - max_positions, max_positions))]
        return AttentionWindow(bias=by_distance.T.contiguous().to(self._kernels.device))


def _buckets(offsets: Tensor) -> Tensor:
    """Return the bias's bucket for each key's offset from the query.

    This computes in float32 and in transformers' order, since some distances fall exactly on a
    bucket's edge.
    """
    distance = offsets.abs()
    log_fraction = (distance.clamp(min=_EXACT) / _EXACT).log() / math.log(_FARTHEST / _EXACT)
    far = (_EXACT + (log_fraction * (_BUCKETS - _EXACT)).long()).clamp(max=_BUCKETS - 1)
    bucket = distance.where(distance < _EXACT, far)
    return torch.where(offsets > 0, bucket + _BUCKETS, bucket)

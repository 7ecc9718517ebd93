"""Cuts a weight by its inputs, for ranks that each multiply a shard and then add their results.

A shard of a quantised weight has exactly the values of the whole. Where a shard begins inside a
quantisation group, the group's factors are repeated over a shorter span.
"""

from dataclasses import replace
from math import gcd

import torch
from torch import Tensor

from ....kernels.exchange import Rank
from ....kernels.quantised import Codes, Factor, Part, Quantised, Weight

_SHORTEST_SPAN = 16  # Any longer span must be a multiple of twice this.


class IndivisibleInputs(Exception):
    """A weight cannot be cut by its inputs, and so has to be cut by its outputs."""


def input_shard(weight: Weight, rank: Rank) -> Weight:
    """Return the columns of `weight` that `rank` multiplies, without reading a quantised one.

    Every rank raises `IndivisibleInputs` if any rank's columns would scatter a group.
    """
    shard = rank.shard(weight.shape[1])
    if isinstance(weight, Tensor):
        return weight[:, shard.start : shard.stop]
    parts = tuple(_part_shard(part, weight, rank) for part in weight.parts)
    return replace(weight, parts=parts, inputs=len(shard))


def _part_shard(part: Part, weight: Quantised, rank: Rank) -> Part:
    sample = part.sample
    stored_at = torch.arange(weight.inputs)  # each input's column in what `read` returns
    if isinstance(sample, Codes) and sample.order is not None:
        stored_at = sample.order.argsort()
    shards = [Rank(index, rank.size).columns(stored_at[None])[0] for index in range(rank.size)]
    factors = (*sample.scales, *sample.offsets) if isinstance(sample, Codes) else ()
    spans = [{each.span: _span_within(shard, each.span) for each in factors} for shard in shards]
    columns, new_spans = shards[rank.index], spans[rank.index]

    def cut(factor: Factor) -> Factor:
        span = new_spans[factor.span]
        return replace(factor, values=factor.values[:, columns[::span] // factor.span], span=span)

    def read(rows: Tensor) -> Codes | Tensor:
        piece = part.read(rows)
        if not isinstance(piece, Codes):
            return piece[:, columns]
        return replace(
            piece,
            codes=piece.codes[:, columns],
            scales=tuple(map(cut, piece.scales)),
            offsets=tuple(map(cut, piece.offsets)),
            order=None,
        )

    return replace(part, read=read)


def _span_within(columns: Tensor, span: int) -> int:
    """Return the longest span of `columns` over which a factor with this `span` is constant."""
    group_starts = (columns // span).diff().nonzero()[:, 0] + 1
    if not len(group_starts):
        return len(columns)
    longest = gcd(span, *group_starts.tolist())
    if longest % _SHORTEST_SPAN:
        raise IndivisibleInputs
    return _SHORTEST_SPAN if longest % (2 * _SHORTEST_SPAN) else longest

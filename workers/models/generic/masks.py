"""Finds which keys each layer attends to, from the mask that transformers would build for it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from .flat import attention
from .spec import Unsupported

# Under this attention implementation, a mask holds no values, but remembers the rule that made it.
IMPLEMENTATION = "prefixserve_probe"


def _remember_rule(
    q_length: int, kv_length: int, mask_function: Callable, **options: Any
) -> Tensor:
    mask = torch.zeros(1, 1, q_length, kv_length)
    mask.rule = mask_function  # type: ignore[attr-defined]
    return mask


AttentionInterface.register(IMPLEMENTATION, attention)
AttentionMaskInterface.register(IMPLEMENTATION, _remember_rule)


def read_mask(mask: Any, context_tokens: int) -> tuple[int | None, int]:
    """Return a mask's sliding window, if it has one, and the longest context that can be served.

    Attention within fixed chunks equals full attention inside the first chunk, so the context ends
    there.
    """
    rule = getattr(mask, "rule", None)
    if rule is None:
        raise Unsupported("builds its own attention mask")
    zero = torch.zeros((), dtype=torch.long)
    keys = torch.arange(context_tokens)

    def visible(query: Tensor, key: Tensor) -> Tensor:
        return rule(zero, zero, query, key).expand(context_tokens)

    reach = int(visible(keys, zero).sum())  # how many queries see the first key
    queries = {0, 1, reach - 1, reach, reach + 1, context_tokens // 2, context_tokens - 1}
    wrong = [
        query
        for query in queries
        if 0 <= query < context_tokens
        and not torch.equal(visible(keys[query], keys), (keys <= query) & (keys > query - reach))
    ]
    if not wrong:
        return (reach if reach < context_tokens else None), context_tokens
    if min(wrong) >= reach > 1:
        return None, reach
    raise Unsupported("has attention that is neither causal nor a causal sliding window")

"""The reference's KV cache. One layer's part is `[blocks, tokens, kv heads, entry]`.

An entry is a key and then a value, or else a latent head's one vector. In int8 it ends with a
float32 scale for each of its two parts.
"""

import torch
from torch import Tensor

from ..interface import SCALE_BYTES, Heads

Locations = tuple[Tensor, Tensor]  # blocks, and offsets in them


def store(cache: Tensor, heads: Heads, locations: Locations, keys: Tensor, values: Tensor) -> None:
    """Write keys and values to the cache, quantising them if it is int8."""
    parts = _parts(keys, heads) if heads.latent else [keys, values]
    if cache.dtype == torch.int8:
        scales = [part.abs().amax(-1, keepdim=True) / 127 for part in parts]
        parts = [(x / scale).nan_to_num().round() for x, scale in zip(parts, scales, strict=True)]
        parts.append(torch.cat(scales, -1).view(torch.int8))
    _entries(cache, heads)[locations] = torch.cat([part.to(cache.dtype) for part in parts], -1)


def load(cache: Tensor, heads: Heads, locations: Locations) -> tuple[Tensor, Tensor]:
    """Return the cached keys and values in float32."""
    entries = _entries(cache, heads)[locations]
    both = entries[..., : heads.cached].float()
    if cache.dtype == torch.int8:
        scales = entries[..., heads.cached :].flatten().clone().view(torch.float32)
        for part, scale in zip(_parts(both, heads), scales.view(-1, 2).T, strict=True):
            part *= scale.view(-1, heads.kv, 1)
    return both[..., : heads.size], both[..., -heads.value_size :]


def _parts(entries: Tensor, heads: Heads) -> list[Tensor]:
    """Split entries into their two separately scaled parts. The second is the value."""
    return list(entries.tensor_split([heads.cached - heads.value_size], -1))


def _entries(cache: Tensor, heads: Heads) -> Tensor:
    width = heads.cached
    if cache.dtype == torch.int8:
        width += SCALE_BYTES
    return cache.unflatten(1, (-1, heads.kv, width))

"""One layer's cache as `[blocks, tokens, kv heads, entry]`.

An entry is a key and then a value, or else a latent head's one vector. In int8 it ends with a
float32 scale for each of its two parts.
"""

import torch
from torch import Tensor

from ..interface import SCALE_BYTES, Heads

Places = tuple[Tensor, Tensor]  # blocks, and offsets in them


def store(cache: Tensor, heads: Heads, places: Places, keys: Tensor, values: Tensor) -> None:
    parts = _parts(keys, heads) if heads.latent else [keys, values]
    if cache.dtype == torch.int8:
        scales = [part.abs().amax(-1, keepdim=True) / 127 for part in parts]
        parts = [(x / scale).nan_to_num().round() for x, scale in zip(parts, scales, strict=True)]
        parts.append(torch.cat(scales, -1).view(torch.int8))
    _entries(cache, heads)[places] = torch.cat([part.to(cache.dtype) for part in parts], -1)


def load(cache: Tensor, heads: Heads, places: Places) -> tuple[Tensor, Tensor]:
    entries = _entries(cache, heads)[places]
    both = entries[..., : heads.cached].float()
    if cache.dtype == torch.int8:
        scales = entries[..., heads.cached :].flatten().clone().view(torch.float32)
        for part, scale in zip(_parts(both, heads), scales.view(-1, 2).T, strict=True):
            part *= scale.view(-1, heads.kv, 1)
    return both[..., : heads.size], both[..., -heads.value_size :]


def _parts(entries: Tensor, heads: Heads) -> list[Tensor]:
    return list(entries.tensor_split([heads.cached - heads.value_size], -1))


def _entries(cache: Tensor, heads: Heads) -> Tensor:
    width = heads.cached + SCALE_BYTES * (cache.dtype == torch.int8)
    return cache.unflatten(1, (-1, heads.kv, width))

"""The operands of paged attention, and the seeded ones on which the tuner tries its tilings."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ...interface import SCALE_BYTES, Heads, PagedKV
from .softmax import cache_scales


@dataclass(frozen=True)
class Problem:
    """The arguments of `Kernels.paged_attention`."""

    queries: Tensor
    heads: Heads
    scale: float
    cache: Tensor
    pages: PagedKV
    out: Tensor
    sinks: Tensor | None = None
    soft_cap: float | None = None

    @property
    def group(self) -> int:
        """The number of query heads for each KV head."""
        return self.heads.queries // self.heads.kv

    @property
    def rows(self) -> int:
        """The number of (token, query head) pairs for each KV head."""
        return len(self.queries) * self.group

    @property
    def kind(self) -> str:
        """Names all that decides which kernel is compiled."""
        heads, pages = self.heads, self.pages
        options = {
            "latent": heads.latent,
            "sinks": self.sinks is not None,
            "soft cap": self.soft_cap,
            "lookahead": pages.lookahead is not None,
            "an unused first position": pages.first,
        }
        cache_type = str(self.cache.dtype).removeprefix("torch.")
        shape = f"{heads.queries}/{heads.kv} heads of {heads.size}, {cache_type}"
        return ", ".join([shape, *(name for name, value in options.items() if value)])

    def seeded(self, num_seqs: int, count: int, length: int) -> "Problem":
        """Return a problem of this kind, whose sequences each have `count` new tokens of `length`.

        It has no window, so that its work is the same for every layer of the kind.
        """
        heads, block_size, device = self.heads, self.pages.block_size, self.queries.device
        generator = torch.Generator(device).manual_seed(0)
        normal = partial(torch.randn, generator=generator, device=device, dtype=self.queries.dtype)
        ints = partial(torch.arange, dtype=torch.int32, device=device)
        table_size, tokens = -(-length // block_size), num_seqs * count
        blocks = num_seqs * table_size
        if self.cache.dtype == torch.int8:
            cache = normal(blocks, block_size * heads.kv * (heads.cached + SCALE_BYTES))
            cache = cache.mul_(32).clamp_(-127, 127).to(torch.int8)
        else:
            cache = normal(blocks, block_size * heads.kv * heads.cached)
        if (scales := cache_scales(cache, heads, block_size)) is not None:
            scales.uniform_(1 / 64, 1 / 32, generator=generator)
        zeros = ints(tokens).zero_()
        pages = PagedKV(
            starts=ints(num_seqs + 1) * count,
            lengths=ints(num_seqs).fill_(length),
            table_starts=ints(num_seqs) * table_size,
            tables=torch.randperm(blocks, generator=generator, dtype=torch.int32, device=device),
            slots=zeros,
            block_size=block_size,
            window=None,
            lookahead=None if self.pages.lookahead is None else zeros,
            first=self.pages.first,
            host_sizes=[(count, length)] * num_seqs,
        )
        queries = normal(tokens, heads.queries * heads.size)
        out = normal(tokens, heads.queries * heads.value_size)
        scale = heads.size**-0.5
        return replace(self, queries=queries, scale=scale, cache=cache, pages=pages, out=out)

    def expected(self, tokens: slice) -> Tensor:
        """Return these rows of a seeded problem's result, computed by torch in float32."""
        heads, pages = self.heads, self.pages
        num_seqs, length = len(pages.lengths), int(pages.lengths[0])
        count = len(self.queries) // num_seqs
        results = []
        for token in range(len(self.queries))[tokens]:
            seq, index = divmod(token, count)
            keys, values = self._cached(pages.tables.view(num_seqs, -1)[seq].long())
            position = length - count + index
            seen = slice(min(pages.first, position), position + 1)
            query = self.queries[token].float().view(heads.kv, -1, heads.size)
            scores = query @ keys[:, seen].mT * self.scale
            if self.soft_cap:
                scores = (scores / self.soft_cap).tanh() * self.soft_cap
            log_mass = scores.logsumexp(2, keepdim=True)
            if self.sinks is not None:
                log_mass = log_mass.logaddexp(self.sinks.view(heads.kv, -1, 1))
            results.append(((scores - log_mass).exp() @ values[:, seen]).flatten())
        return torch.stack(results)

    def _cached(self, table: Tensor) -> tuple[Tensor, Tensor]:
        """Return the keys and the values in these blocks, as `[KV heads, positions, size]`."""
        heads, block_size = self.heads, self.pages.block_size
        blocks = self.cache[table]
        entries = blocks[:, : block_size * heads.kv * heads.cached].float()
        entries = entries.view(len(table), -1, heads.kv, block_size, heads.size)
        entries = entries.permute(2, 0, 3, 1, 4).reshape(heads.kv, -1, heads.cached)
        if (scales := cache_scales(blocks, heads, block_size)) is not None:
            by_part = scales.view(len(table), 2, heads.kv, block_size).permute(1, 2, 0, 3)
            parts = entries.tensor_split([heads.cached - heads.value_size], 2)
            for part, part_scales in zip(parts, by_part, strict=True):
                part *= part_scales.reshape(heads.kv, -1, 1)
        return entries[..., : heads.size], entries[..., -heads.value_size :]

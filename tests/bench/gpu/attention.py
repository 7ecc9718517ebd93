"""Attention alone on uneven batches, beside FlashInfer and FlashAttention where they are installed.

FlashInfer reads our cache as it is. FlashAttention gets unpaged copies, which suit it best. A
peer's result must agree with ours before it is timed.
"""

from dataclasses import dataclass
from functools import partial
from importlib import import_module
from itertools import accumulate

import torch
from torch import Tensor

from bench.common.measure import print_table
from bench.gpu.common import device_seconds
from gpu_kit.events import emit
from prefixserve.kernels.interface import Heads, PagedKV
from support.backends import assert_close

BLOCK = 16
_WORKSPACE_BYTES = 256 << 20


@dataclass(frozen=True)
class Batch:
    """One step's random queries and paged caches, for (new tokens, length) sequences."""

    heads: Heads
    counts: tuple[int, ...]
    lengths: tuple[int, ...]
    queries: Tensor  # [tokens, heads, size]
    caches: Tensor  # [layers, blocks, 2, KV heads, BLOCK, size]; so many that none stays in L2
    tables: list[Tensor]

    @classmethod
    def random(cls, kernels, heads, sequences, layers):
        counts, lengths = zip(*sequences, strict=True)
        needs = [-(-length // BLOCK) for length in lengths]
        tensor = partial(torch.randn, dtype=kernels.dtype, device=kernels.device)
        queries = tensor(sum(counts), heads.queries, heads.size)
        caches = tensor(layers, sum(needs), 2, heads.kv, BLOCK, heads.size)
        tables = torch.randperm(sum(needs), dtype=torch.int32, device=kernels.device).split(needs)
        return cls(heads, counts, lengths, queries, caches, list(tables))

    def ints(self, values):
        return torch.tensor(list(values), dtype=torch.int32, device=self.queries.device)

    def starts(self, sizes):
        return self.ints(accumulate(sizes, initial=0))


def ours(kernels, batch):
    """Return a launch for each layer, which returns its result. The peers below do the same."""
    starts, table_starts = batch.starts(batch.counts), batch.starts(map(len, batch.tables))[:-1]
    tables, out = torch.cat(batch.tables), torch.empty_like(batch.queries)
    pages = PagedKV(starts, batch.ints(batch.lengths), table_starts, tables, starts, BLOCK, None)
    attend = partial(kernels.paged_attention, batch.queries.flatten(1), batch.heads)

    def launch(cache):
        attend(batch.heads.size**-0.5, cache, pages, out.flatten(1))
        return out

    return [partial(launch, cache.flatten(1)) for cache in batch.caches]


def flashinfer(module, batch):
    heads, workspace = batch.heads, batch.queries.new_zeros(_WORKSPACE_BYTES, dtype=torch.uint8)
    last_blocks = batch.ints((length - 1) % BLOCK + 1 for length in batch.lengths)
    paging = (batch.starts(map(len, batch.tables)), torch.cat(batch.tables), last_blocks)
    shape, dtype = (heads.queries, heads.kv, heads.size, BLOCK), batch.queries.dtype
    if max(batch.counts) == 1:
        wrapper = module.BatchDecodeWithPagedKVCacheWrapper(workspace, "HND", use_tensor_cores=True)
        wrapper.plan(*paging, *shape, q_data_type=dtype)
    else:
        wrapper = module.BatchPrefillWithPagedKVCacheWrapper(workspace, "HND")
        wrapper.plan(batch.starts(batch.counts), *paging, *shape, causal=True, q_data_type=dtype)
    return [partial(wrapper.run, batch.queries, cache) for cache in batch.caches]


def flash_attention(module, batch, **options):
    def unpaged(cache):
        """Keys and values, each [positions, KV heads, size]."""
        sequences = zip(batch.tables, batch.lengths, strict=True)
        by_token = cache.permute(1, 0, 3, 2, 4)
        return torch.cat([by_token[:, table].flatten(1, 2)[:, :n] for table, n in sequences], 1)

    sequences = (*map(batch.starts, (batch.counts, batch.lengths)), max(batch.counts))
    attend = partial(module.flash_attn_varlen_func, causal=True, **options)
    return [
        partial(attend, batch.queries, *unpaged(cache), *sequences, max(batch.lengths))
        for cache in batch.caches
    ]


PEERS = {
    "FlashAttention 2": ("flash_attn", flash_attention),
    "FlashAttention 3": ("flash_attn_interface", partial(flash_attention, num_splits=0)),
    "FlashInfer": ("flashinfer", flashinfer),
}


def installed_peers():
    for name, (module, launches) in PEERS.items():
        try:
            yield name, partial(launches, import_module(module))
        except ImportError as error:
            print(f"{name} is not measured: {error}")


def report_attention(kernels_with, shape, sizes):
    kernels, rows, ours_s = kernels_with(None, False), [], {}
    queries, context, batch = shape["num_attention_heads"], sizes.context, max(sizes.batches)
    heads = Heads(queries, shape["num_key_value_heads"], shape["hidden_size"] // queries)
    others, chunk = [(1, context)] * (batch - 1), sizes.prefill // 2
    kinds = {f"decode, {n} x {context}": [(1, context)] * n for n in sizes.batches} | {
        "one long context among short ones": [(1, sizes.long_context), *others],
        "a prefill among decoding": [*others, (chunk, chunk)],
        f"prefill, {sizes.prefill}": [(sizes.prefill, sizes.prefill)],
    }
    arms = {
        "ours": partial(ours, kernels),
        "ours, batch_invariant": partial(ours, kernels_with(None, True)),
    }
    for arm, prepare in (arms | dict(installed_peers())).items():
        for step, sequences in kinds.items():
            case = Batch.random(kernels, heads, sequences, -(-shape["num_hidden_layers"] // 2))
            try:
                launches = prepare(case)
                assert_close(launches[0](), ours(kernels, case)[0]())
                took = device_seconds(kernels, launches, sizes.rounds)
            except Exception as error:
                if arm in arms:
                    raise
                emit(result={"attention": arm, "step": step, "error": repr(error)})
                print(f"{arm} is not measured in {step}: {error!r}")
                continue
            ratio = took / ours_s.setdefault(step, took)
            emit(result={"attention": arm, "step": step, "s": took, "of_ours": ratio})
            rows.append((arm, step, f"{took * 1e6:,.1f}", f"{ratio:.2f}"))
    print_table(("Attention", "Step", "µs", "Of our time"), rows)

"""One function for each operation. It builds the operands, and returns the launch to check."""

from collections.abc import Sequence
from dataclasses import fields, replace
from functools import partial
from itertools import accumulate

import torch

from ....kernels.cuda.recurrent.problem import Problem as RecurrentProblem
from ....kernels.experts import ClippedSwiglu, ExpertMlps, Routes, Routing
from ....kernels.interface import Heads, LoraBank, PagedKV, Rotation
from ....kernels.linear import Activation
from ....kernels.quantised import Codes
from ....kernels.recurrent import Recurrence
from ....kernels.sampling import Logprobs, SamplerOutput, SamplingMetadata, Strategy
from ...models.layout import CacheLayout, CacheSpec
from .operands import TOKENS, Launch, Operands, size_of

_BLOCK_SIZE = 16
_LORA_RANK = 16
_LONG_PROMPT = 1 << 16, 1 << 16  # its new tokens, and its length


def embed(make: Operands, width: int, like: Codes | None = None) -> Launch:
    table = make.matrix(64, width, like)
    out = make.output(TOKENS, width)
    tokens = make.ints(7 * index % 64 for index in range(TOKENS))
    run = partial(make.kernels.embed, tokens, table, width**0.5, out)
    return Launch(run, [out], 2 * out.nbytes)


def linear(
    make: Operands,
    rows: int,
    outputs: int,
    inputs: int,
    like: Codes | None = None,
    dtype: torch.dtype | None = None,
) -> Launch:
    matrix = make.matrix(outputs, inputs, like)
    x = make.inputs(rows, inputs, like)
    out = make.output(rows, outputs, dtype=dtype)
    bits = like.bits if like else 8 * make.kernels.weight_dtype.itemsize
    moved = size_of(x, out) + outputs * inputs * bits // 8
    run = partial(make.kernels.linear, x, matrix, out)
    usual_size = _usual_output(like) if like else 0.0
    return Launch(run, [out], moved, 2 * rows * outputs * inputs, usual_size=usual_size)


def _usual_output(like: Codes) -> float:
    """Return the usual size of a product with rows like this one.

    The rows share their offsets, so a token's outputs rise and fall together, and can all be small.
    """
    every_code = (torch.arange(like.codes.shape[1]) % len(like.table)).byte()
    return float(replace(like, codes=every_code[None]).dequantised().norm())


def add_lora(make: Operands, width: int) -> Launch:
    kernels = make.kernels
    down, up = (
        make.host(2, _LORA_RANK, width, scale=size**-0.5).to(kernels.device, kernels.weight_dtype)
        for size in (width, _LORA_RANK)
    )
    bank = LoraBank(down, up, make.ints([_LORA_RANK] * 2))
    x = make.activations(TOKENS, width)
    out = make.activations(TOKENS, width)
    slots = make.ints(index % 3 - 1 for index in range(TOKENS))
    return Launch(partial(kernels.add_lora, x, bank, slots, out), [out], size_of(x, out, down, up))


def rms_norm(make: Operands, width: int) -> Launch:
    x = make.activations(TOKENS, width)
    residual = make.activations(TOKENS, width)
    out = make.output(TOKENS, width)
    run = partial(make.kernels.rms_norm, x, make.floats(width), 1e-6, out, residual)
    return Launch(run, [out, residual], 4 * x.nbytes)


def activate(make: Operands, kind: Activation, width: int) -> Launch:
    gate, up = make.activations(TOKENS, 2 * width).chunk(2, 1)
    out = make.output(TOKENS, width)
    return Launch(partial(make.kernels.activate, gate, kind, out, up), [out], 3 * out.nbytes)


def rotate(make: Operands, heads: Heads) -> Launch:
    qkv = make.activations(TOKENS, heads.width)
    angles = make.floats(TOKENS, _rotary_pairs(heads))
    rotation = Rotation(torch.cat([angles.cos(), angles.sin()], 1))
    positions = make.ints(reversed(range(TOKENS)))
    cache, pages = _paged_cache(make, heads, [TOKENS], None)
    run = partial(make.kernels.rotate_and_store, qkv, heads, positions, rotation, cache, pages)
    return Launch(run, [qkv[:, : heads.queries * heads.size]], 2 * qkv.nbytes)


def attention(
    make: Operands,
    heads: Heads,
    chunks: Sequence[int],
    lengths: Sequence[int],
    window: int | None,
    has_sinks: bool,
    soft_cap: float | None,
) -> Launch:
    """Store each sequence's KV, and attend from a chunk of queries at its end."""
    kernels = make.kernels
    cache, pages = _filled_cache(make, heads, chunks, lengths, window)
    tokens = sum(chunks)
    queries = make.activations(tokens, heads.queries * heads.size)
    out = make.output(tokens, heads.queries * heads.value_size)
    sinks = make.floats(heads.queries) if has_sinks else None
    scale = heads.size**-0.5
    run = partial(
        kernels.paged_attention, queries, heads, scale, cache, pages, out, sinks, soft_cap
    )
    seen = [min(length, window or length) for length in lengths]
    moved = size_of(queries, out) + sum(seen) * heads.kv * heads.cached * cache.itemsize
    scores = heads.queries * sum(chunk * keys for chunk, keys in zip(chunks, seen, strict=True))
    return Launch(run, [out], moved, 2 * scores * (heads.size + heads.value_size))


def expanded_attention(
    make: Operands,
    heads: Heads,
    chunks: Sequence[int],
    lengths: Sequence[int],
    key_size: int,
    value_size: int,
) -> Launch:
    """Run a latent layer's attention as the back end would for a long prompt."""
    kernels = make.kernels
    cache, pages = _filled_cache(make, heads, chunks, lengths, None)
    pages = replace(pages, host_sizes=list(zip(chunks, lengths, strict=True)))
    from_queries, to_values = (
        kernels.stack((make.matrix(*shape) for _ in range(heads.queries)), heads.queries)
        for shape in ((heads.latent, key_size), (value_size, heads.latent))
    )
    tokens, rope_size = sum(chunks), heads.size - heads.latent
    queries = make.activations(tokens, heads.queries, heads.size)
    plain = queries[..., rope_size : rope_size + key_size].clone()
    latents = make.output(tokens, heads.queries, heads.latent)
    out = make.output(tokens, heads.queries, value_size)
    operands = queries.flatten(1), heads, heads.size**-0.5, cache, pages
    expands = kernels.first_expanded(heads, replace(pages, host_sizes=[_LONG_PROMPT])) is not None

    def run() -> None:
        if expands:
            kernels.expanded_attention(*operands, 0, (from_queries, to_values), out.flatten(1))
        else:
            kernels.linear_heads(plain, from_queries, queries[..., rope_size:])
            kernels.paged_attention(*operands, latents.flatten(1))
            kernels.linear_heads(latents, to_values, out)

    scores = heads.queries * sum(chunk * length for chunk, length in pages.host_sizes or ())
    flops = 2 * scores * (rope_size + key_size + value_size)
    return Launch(run, [out.flatten(1)], size_of(plain, out, cache), flops)


def _filled_cache(
    make: Operands, heads: Heads, chunks: Sequence[int], lengths: Sequence[int], window: int | None
) -> tuple[torch.Tensor, PagedKV]:
    """Return a cache that holds each sequence's KV, and the pages of a chunk at its end."""
    cache, pages = _paged_cache(make, heads, lengths, window)
    # Quarter turns rotate the keys without rounding them.
    angles = make.floats(max(lengths), _rotary_pairs(heads)).round() * torch.pi / 2
    rotation = Rotation(torch.cat([angles.cos(), angles.sin()], 1).round())
    positions = make.ints(position for length in lengths for position in range(length))
    qkv = make.activations(sum(lengths), heads.width)
    make.kernels.rotate_and_store(qkv, heads, positions, rotation, cache, pages)

    tokens = sum(chunks)
    pages = replace(pages, starts=make.ints([0, *accumulate(chunks)]), slots=pages.slots[:tokens])
    return cache, pages


def _rotary_pairs(heads: Heads) -> int:
    return (heads.size - heads.latent) // 2


def _paged_cache(
    make: Operands, heads: Heads, lengths: Sequence[int], window: int | None
) -> tuple[torch.Tensor, PagedKV]:
    """Return one layer's empty cache, and the pages of whole sequences in descending blocks."""
    spec = CacheSpec(heads.kv, heads.size, window, bool(heads.latent))
    layout = CacheLayout.of({0: spec}, scaled=make.kernels.cache_dtype == torch.int8)
    *table_starts, blocks = [0, *accumulate(-(-length // _BLOCK_SIZE) for length in lengths)]
    pool = make.kernels.allocate_cache(layout.depth, blocks, _BLOCK_SIZE, layout.level_values)
    tables = range(blocks)[::-1]
    slots = (
        tables[start + position // _BLOCK_SIZE] * _BLOCK_SIZE + position % _BLOCK_SIZE
        for start, length in zip(table_starts, lengths, strict=True)
        for position in range(length)
    )
    indices = map(make.ints, ([0, *accumulate(lengths)], lengths, table_starts, tables, slots))
    starts, ends, firsts, block_ids, token_slots = indices
    pages = PagedKV(starts, ends, firsts, block_ids, token_slots, _BLOCK_SIZE, window)
    return layout.layer_cache(pool, 0), pages


def copy_blocks(make: Operands, values: int) -> Launch:
    pool = make.kernels.allocate_cache(2, 4, _BLOCK_SIZE, values)
    pool.copy_(make.host(*pool.shape, scale=16).round())  # whole numbers, which int8 can hold too
    run = partial(make.kernels.copy_blocks, pool, make.ints([0, 3, 2, 1]).view(2, 2))
    return Launch(run, [pool], pool.nbytes)


def route(make: Operands, routing: Routing) -> Launch:
    logits = make.floats(TOKENS, routing.experts)
    experts = make.output(TOKENS, routing.chosen, dtype=torch.int32)
    weights = make.output(TOKENS, routing.chosen, dtype=torch.float32)
    run = partial(make.kernels.route, logits, routing, Routes(experts, weights))
    return Launch(run, [experts, weights], size_of(logits, experts, weights))


def mix_experts(
    make: Operands,
    rows: int,
    width: int,
    up_outputs: int,
    inner_size: int,
    activation: Activation | ClippedSwiglu,
) -> Launch:
    """Send each token to two of three experts."""
    kernels = make.kernels
    up = kernels.stack((make.matrix(up_outputs, width) for _ in range(3)), 3)
    down = kernels.stack((make.matrix(width, inner_size) for _ in range(3)), 3)
    routes = _two_of_three(make, rows)
    x = make.activations(rows, width)
    out = make.output(rows, width)
    run = partial(kernels.mix_experts, x, routes, ExpertMlps(up, activation, down), out)
    weights = width * (up_outputs + inner_size)
    moved = min(3, 2 * rows) * weights * kernels.weight_dtype.itemsize
    return Launch(run, [out], moved, 4 * rows * weights)


def quantised_experts(make: Operands, rows: int, outputs: int, like: Codes) -> Launch:
    """Run the down projections of three experts whose rows are like this one."""
    kernels = make.kernels
    inputs = like.codes.shape[1]
    down = kernels.stack((make.matrix(outputs, inputs, like) for _ in range(3)), 3)
    inner = make.inputs(2 * rows, inputs, like)
    out = make.output(rows, outputs)
    run = partial(kernels.contract_experts, inner, _two_of_three(make, rows), down, out)
    moved = min(3, 2 * rows) * outputs * inputs * like.bits // 8
    return Launch(run, [out], moved, 4 * rows * outputs * inputs, usual_size=_usual_output(like))


def _two_of_three(make: Operands, rows: int) -> Routes:
    picks = make.ints(expert for row in range(rows) for expert in range(3) if expert != row % 3)
    return Routes(picks.view(rows, 2), make.floats(rows, 2).softmax(1))


def recur(make: Operands, shape: Recurrence, tokens: int) -> Launch:
    """Run a new sequence, and then its tokens again from the state that it saved."""
    kernels = make.kernels
    first = RecurrentProblem.seeded(shape, tokens, kernels.dtype, kernels.device)
    metadata = replace(first.metadata, sources=make.ints([0]))
    outputs = [make.output(*first.out.shape) for _ in range(2)]

    def run() -> None:
        kernels.recur(**vars(replace(first, out=outputs[0])))
        kernels.recur(**vars(replace(first, metadata=metadata, out=outputs[1])))

    return Launch(run, outputs, 2 * size_of(first.inputs.channels, first.out, first.state.slots))


def sample(make: Operands, vocabulary: int) -> Launch:
    """Sample four sequences: greedily, with no truncation, with top-k, and with top-p.

    The first also verifies three drafts, of which the last is wrong.
    """
    logits = 3 * make.floats(7, vocabulary)
    drafts = [*logits[:2].argmax(1).tolist(), int(logits[2].argmin())]
    device = make.kernels.device
    floats = partial(torch.tensor, dtype=torch.float32, device=device)
    unused = {field.name: make.ints([0] * 5) for field in fields(SamplingMetadata)}
    metadata = replace(
        SamplingMetadata(**unused),
        starts=make.ints([0, 4, 5, 6, 7]),
        drafts=make.ints(drafts + [-1] * 4),
        keys=make.ints(range(4)).long(),
        temperatures=floats([0, 1, 0.8, 0.7]),
        top_ks=make.ints([0, 0, 20, 0]),
        top_ps=floats([1, 1, 1, 0.8]),
        min_ps=floats([0] * 4),
        repetition_penalties=floats([1] * 4),
        frequency_penalties=floats([0] * 4),
        presence_penalties=floats([0] * 4),
        max_lengths=make.ints([100] * 4),
        biases=floats([0]),
        mask_rows=make.ints([-1] * 7),
        masks=make.output(1, -(-vocabulary // 32), dtype=torch.int32),
    )
    out = SamplerOutput(make.output(7, dtype=torch.int32), make.output(4, dtype=torch.int32))
    run = partial(make.kernels.sample, logits, metadata, Strategy.TARGET_MATCH, 0, out)
    return Launch(run, [out.tokens, out.counts], logits.nbytes, recordable=False)


def logprobs(make: Operands, vocabulary: int) -> Launch:
    logits = make.floats(4, vocabulary)
    out = Logprobs(
        make.output(4, dtype=torch.float32),
        make.output(4, 3, dtype=torch.int32),
        make.output(4, 3, dtype=torch.float32),
    )
    run = partial(make.kernels.logprobs, logits, make.ints(range(4)), make.ints([3] * 4), out)
    outputs = [out.chosen, out.top_tokens, out.top_values]
    return Launch(run, outputs, logits.nbytes, recordable=False)

"""What is particular to the CUDA kernels. tests/kernels/test_layers.py has the general cases."""

import math
from functools import partial
from unittest import mock

import pytest
import torch

from prefixserve.kernels.interface import HeadNorms, Heads, LoraBank, PagedKV, Rotation
from support.backends import CUDA, ON_GPU, assert_close, backend
from support.paged import PagedSequences, random_qkv


@pytest.fixture
def kernels():
    return backend(f"{CUDA}-float16")


def ints(kernels, values):
    return torch.tensor(values, dtype=torch.int32, device=kernels.device)


def check_attention(kernels, reference, heads, steps, normed=False, **options):
    sequences = [random_qkv(sum(n), heads, kernels.dtype) for n in zip(*steps, strict=True)]
    weights = 1 + torch.randn(2, heads.size) / 4
    ours, theirs = (
        PagedSequences(
            each,
            heads,
            sequences,
            norms=HeadNorms(*weights.to(each.device), 1e-6) if normed else None,
            **options,
        )
        for each in (kernels, reference)
    )
    for counts in steps:
        assert_close(ours.feed(counts), theirs.feed(counts))


def check_rows(kernels, reference, width):
    """Every operation within a row, each on the result of the one before."""
    table, affine = torch.randn(5, width).to(kernels.dtype), torch.randn(2, width)
    results = []
    for each in (kernels, reference):
        x, residual = torch.ones(2, 3, width, dtype=each.dtype, device=each.device)
        weight, bias = affine.to(each.device)
        each.embed(ints(each, [4, 0, 2]), each.pack(table), 0.5, x)
        each.rms_norm(x, weight, 1e-5, x, residual)
        each.activate(x, "silu", x, residual)
        each.layer_norm(x, weight, bias, 1e-5, x, residual)
        results.append(x)
    assert_close(*results)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_other_types_match_the_reference(reference, dtype):
    kernels = backend(f"{CUDA}-{dtype}")
    check_rows(kernels, reference, 72)
    check_attention(kernels, reference, Heads(4, 1, 64), [(37,), (1,)], normed=True)


@pytest.mark.parametrize("width", [1, 37, 1100])
def test_rows_need_not_be_whole_packs_or_warps(kernels, reference, width):
    check_rows(kernels, reference, width)


def test_a_row_may_be_longer_than_a_block_of_packs(kernels, reference):
    check_rows(kernels, reference, 8 * 1024 + 8)


@pytest.mark.parametrize("size", [8, 26, 80, 150])
def test_heads_need_not_be_a_power_of_two(kernels, reference, size):
    check_attention(kernels, reference, Heads(3, 1, size), [(20,), (1,)], normed=True)


@pytest.mark.parametrize("window", [None, 150])
@pytest.mark.parametrize("processors", [1, 12])
def test_a_long_context_gives_one_answer_however_it_is_split(
    kernels, reference, monkeypatch, processors, window
):
    heads = Heads(2, 1, 32)
    rows = random_qkv(700, heads, kernels.dtype)
    ours, theirs = (PagedSequences(k, heads, [rows], window=window) for k in (kernels, reference))
    for paged in (ours, theirs):
        paged.feed((676,))
    monkeypatch.setattr(kernels.gpu, "processors", processors)
    for count in (1, 3, 20):
        assert_close(ours.feed((count,)), theirs.feed((count,)))


def test_sequences_are_found_among_hundreds_of_empty_ones(kernels, reference):
    heads, counts = Heads(1, 1, 32), [0] * 260
    counts[3], counts[255], counts[256], counts[259] = 2, 1, 17, 1
    check_attention(kernels, reference, heads, [counts])


@pytest.mark.parametrize("tokens", [3, 70])
def test_adapters_of_several_tiles_match_the_reference(kernels, reference, tokens):
    ranks, dtype = [40, 3, 17], kernels.dtype
    used = (torch.arange(40) < torch.tensor(ranks)[:, None])[..., None]
    down, up = (torch.randn(3, 40, width).mul(used / 8).to(dtype) for width in (300, 140))
    x, base = torch.randn(tokens, 300).to(dtype), torch.randn(tokens, 140).to(dtype)
    slots, results = [token // 2 % 4 - 1 for token in range(1, tokens + 1)], []
    for each in (kernels, reference):
        inputs, out, *weights = (
            t.to(each.device, each.dtype, copy=True) for t in (x, base, down, up)
        )
        each.add_lora(inputs, LoraBank(*weights, ints(each, ranks)), ints(each, slots), out)
        results.append(out)
    assert_close(*results)


def test_projections_of_one_input_share_their_adapters_launches(kernels, reference):
    widths, ranks, dtype = (140, 16, 40, 8), [[20, 3], [0, 17], [5, 0], [1, 1]], kernels.dtype
    used = (torch.arange(20) < torch.tensor(ranks)[..., None])[..., None]
    downs = (torch.randn(4, 2, 20, 40) * used / 8).to(dtype)
    ups = [(torch.randn(2, 20, n) * used[at] / 8).to(dtype) for at, n in enumerate(widths)]
    x, base, results = torch.randn(3, 40).to(dtype), torch.randn(3, sum(widths)).to(dtype), []
    with mock.patch.object(kernels.gpu, "launch_triton", wraps=kernels.gpu.launch_triton) as launch:
        for each in (kernels, reference):
            moved = partial(torch.Tensor.to, device=each.device, dtype=each.dtype, copy=True)
            banks = list(map(LoraBank, moved(downs), map(moved, ups), ints(each, ranks)))
            results.append(out := moved(base))
            each.add_loras(moved(x), banks, ints(each, [1, -1, 0]), out.split(widths, 1))
    assert_close(*results)
    assert launch.call_count == 2 + 2  # for the first three, and for the fourth


def test_bfloat16_queries_read_an_int8_cache(reference):
    check_attention(backend(f"{CUDA}-bfloat16-int8"), reference, Heads(2, 1, 32), [(9,), (1,)])


def test_a_mixed_step_matches_the_reference(kernels, reference, monkeypatch):
    monkeypatch.setattr(kernels.gpu, "processors", 4)  # so that both kinds of tile are cut
    check_attention(kernels, reference, Heads(2, 1, 16), [(130, 130, 0), (1, 40, 3)])


def test_offsets_in_a_large_cache_do_not_wrap(kernels, reference, tmp_path):
    heads, far = Heads(2, 2, 32), 2**20  # this block begins 2**31 values into its layer
    shape = (2, far + 4, 16 * 2 * heads.kv * heads.size)
    if ON_GPU:
        cache = kernels.allocate_cache(2, far + 4, 16, 2 * heads.kv * heads.size)
    else:  # a sparse file takes no memory
        with open(tmp_path / "cache", "wb") as file:
            file.truncate(2 * math.prod(shape))
        cache = torch.from_file(file.name, True, math.prod(shape), dtype=kernels.dtype).view(shape)
    rows = random_qkv(21, heads, kernels.dtype)
    ours, theirs = (PagedSequences(each, heads, [rows]) for each in (kernels, reference))
    ours.cache, ours.tables = cache, [[far + 1, 3]]
    assert_close(ours.feed((20,)), theirs.feed((20,)))
    kernels.copy_blocks(cache, ints(kernels, [[far + 1, 5], [3, far + 3]]))
    ours.tables = [[5, far + 3]]
    assert_close(ours.feed((1,)), theirs.feed((1,)))


def test_an_empty_batch_changes_nothing(kernels):
    heads, none = Heads(2, 1, 32), ints(kernels, [])
    rows = torch.ones(1, 128, dtype=kernels.dtype, device=kernels.device)
    x, weight = rows[:0], torch.ones(128, device=kernels.device)
    matrix = kernels.pack(torch.ones(128, 128))
    cache = kernels.allocate_cache(1, 1, 16, 2 * heads.kv * heads.size)
    pages = PagedKV(ints(kernels, [0]), none, none, none, none, 16, None)
    cache.fill_(1)
    kernels.embed(none, matrix, 2.0, x)
    kernels.linear(x, matrix, x)
    kernels.add_lora(x, LoraBank(rows[None], rows[None], ints(kernels, [1])), none, x)
    kernels.rms_norm(x, weight, 1.0, x)
    kernels.layer_norm(x, weight, weight, 1.0, x)
    kernels.activate(x, "silu", x)
    kernels.rotate_and_store(x, heads, none, Rotation(weight.view(4, 32)), cache[0], pages)
    kernels.paged_attention(x[:, :64], heads, 1.0, cache[0], pages, x[:, :64])
    kernels.segment_attention(x, heads, 1.0, pages.starts, x[:, :64])
    kernels.copy_blocks(cache, none.view(0, 2))
    assert (rows == 1).all() and (cache == 1).all()


def test_a_tensor_of_the_wrong_type_or_layout_is_refused_by_name(kernels):
    x = torch.ones(8, 8, dtype=kernels.dtype, device=kernels.device)
    weight = torch.ones(8, device=kernels.device)
    with pytest.raises(TypeError, match=r"`weight` as torch\.float32.*got torch\.float16"):
        kernels.rms_norm(x, weight.half(), 1e-5, x)
    with pytest.raises(TypeError, match=r"`out`.*contiguous in each row.*\(1, 8\)"):
        kernels.rms_norm(x, weight, 1e-5, x.T)

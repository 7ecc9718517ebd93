"""Each operation of a forward pass, on each back end, against the reference."""

import math
from itertools import accumulate

import pytest
import torch

from prefixserve.kernels.interface import AttentionWindow, HeadNorms, Heads, LoraBank
from support.backends import assert_close
from support.paged import PagedSequences, random_qkv


def values(dtype, *shape):
    """Random float32 numbers that `dtype` holds exactly, with an outlier at each end."""
    x = torch.randn(*shape)
    x.view(-1)[:1], x.view(-1)[-1:] = 12, -9
    return x.to(dtype).float()


def placed(kernels, x):
    """`x` on the device, as a column slice between columns of NaN."""
    wide = torch.full((len(x), x.shape[1] + 16), math.nan).to(kernels.device, kernels.dtype)
    wide[:, 8:-8] = x
    return wide[:, 8:-8]


def blank(kernels, rows, width):
    return placed(kernels, torch.full((rows, width), math.nan))


def assert_result(out, expected, *dtypes):
    assert_close(out, expected, *dtypes)
    assert out._base[:, :8].isnan().all() and out._base[:, -8:].isnan().all(), "wrote out of bounds"


def ints(numbers, device="cpu"):
    return torch.tensor(numbers, dtype=torch.int32, device=device)


@pytest.mark.parametrize("rows", [1, 2, 7, 17, 100])
@pytest.mark.parametrize(
    ("outputs", "inputs", "biased"), [(64, 96, False), (200, 72, True), (8, 1048, True)]
)
def test_linear_matches_the_reference(kernels, reference, rows, outputs, inputs, biased):
    x, weight = values(kernels.dtype, rows, inputs), values(kernels.weight_dtype, outputs, inputs)
    bias = values(kernels.dtype, outputs) if biased else None
    out, expected = blank(kernels, rows, outputs), torch.empty(rows, outputs)
    kernels.linear(placed(kernels, x), kernels.pack(weight, bias), out)
    reference.linear(x, reference.pack(weight, bias), expected)
    assert_result(out, expected)


def test_one_table_embeds_tokens_and_gives_float32_logits(kernels):
    weight, tokens = values(kernels.weight_dtype, 131, 40), [0, 130, 17, 17, 64, 47]
    table, hidden = kernels.pack(weight), blank(kernels, len(tokens), 40)
    kernels.embed(ints(tokens, kernels.device), table, 2.0, hidden)
    assert_result(hidden, weight[tokens] * 2)
    logits = torch.empty(len(tokens), 131, device=kernels.device)
    kernels.linear(hidden, table, logits)
    assert_close(logits, weight[tokens] * 2 @ weight.T, kernels.dtype)


@pytest.mark.parametrize("slots", [[2], [-1, -1], [0, 2, -1, 1, 0, 0, 3, 0, 0, 0, 2]])
def test_each_token_gets_its_own_adapter(kernels, reference, slots):
    dtype, device, ranks = kernels.weight_dtype, kernels.device, [16, 0, 5, 1]
    used = (torch.arange(16) < torch.tensor(ranks)[:, None])[..., None]
    down, up = values(dtype, 4, 16, 72) * used / 8, values(dtype, 4, 16, 88) * used
    x, expected = values(kernels.dtype, len(slots), 72), values(kernels.dtype, len(slots), 88)
    out = placed(kernels, expected)
    bank = LoraBank(down.to(device, dtype), up.to(device, dtype), ints(ranks, device))
    kernels.add_lora(placed(kernels, x), bank, ints(slots, device), out)
    reference.add_lora(x, LoraBank(down, up, ints(ranks)), ints(slots), expected)
    assert_result(out, expected)


@pytest.mark.parametrize("summed", [False, True])
@pytest.mark.parametrize(("rows", "width"), [(1, 8), (3, 72), (9, 1160)])
def test_rms_norm_matches_the_reference_in_place(kernels, reference, rows, width, summed):
    x, weight = values(kernels.dtype, rows, width), torch.randn(width)
    total = values(kernels.dtype, rows, width) if summed else None
    out, residual = placed(kernels, x), placed(kernels, total) if summed else None
    kernels.rms_norm(out, weight.to(kernels.device), 0.1, out, residual)
    reference.rms_norm(x, weight, 0.1, x, total)
    assert_result(out, x)
    if summed:
        assert_result(residual, total)


@pytest.mark.parametrize("summed", [False, True])
@pytest.mark.parametrize(("rows", "width"), [(1, 8), (3, 72), (13, 384)])
def test_layer_norm_matches_the_reference_in_place(kernels, reference, rows, width, summed):
    x, affine = (values(kernels.dtype, rows, width) + 3).to(kernels.dtype), torch.randn(2, width)
    other = values(kernels.dtype, rows, width) if summed else None
    source, residual = placed(kernels, x), placed(kernels, other) if summed else None
    out, expected = residual if summed else source, torch.empty(rows, width)
    kernels.layer_norm(source, *affine.to(kernels.device), 0.1, out, residual)
    reference.layer_norm(x.float(), *affine, 0.1, expected, other)
    assert_result(out, expected)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("kind", ["silu", "gelu", "gelu_tanh"])
def test_activations_match_the_reference_in_place(kernels, reference, kind, gated):
    x = values(kernels.dtype, 9, 328) * 2
    up = values(kernels.dtype, 9, 328) if gated else None
    out = placed(kernels, x)
    kernels.activate(out, kind, out, placed(kernels, up) if gated else None)
    reference.activate(x, kind, x, up)
    assert_result(out, x)


@pytest.mark.parametrize("kind", ["silu", "gelu", "gelu_tanh"])
def test_activations_saturate_without_overflow(kernels, kind):
    x = torch.tensor([[-32768.0, -1024, -96, 0, 0, 96, 1024, 32768]])
    out = blank(kernels, 1, 8)
    kernels.activate(placed(kernels, x), kind, out)
    torch.testing.assert_close(out.float().cpu(), x.relu())


def check_attention(kernels, reference, heads, steps, padding=0, norms=None, **options):
    sequences = [random_qkv(sum(n), heads, kernels.dtype) for n in zip(*steps, strict=True)]
    ours, theirs = (
        PagedSequences(
            backend,
            heads,
            sequences,
            norms=None if norms is None else HeadNorms(*norms.to(backend.device), 1e-6),
            **options,
        )
        for backend in (kernels, reference)
    )
    for counts in steps:
        assert_close(ours.feed(counts, padding), theirs.feed(counts), kernels.cache_dtype)
    assert ours.cache[0].isnan().all() and ours.cache[1, ours.spare :].isnan().all()


@pytest.mark.parametrize(
    "heads", [Heads(2, 2, 32), Heads(6, 2, 64), Heads(4, 1, 128), Heads(2, 1, 256)], ids=str
)
def test_prefill_decode_and_verification_share_a_step(kernels, reference, heads):
    check_attention(kernels, reference, heads, [(70, 15, 0), (1, 5, 18), (1, 1, 1)])


@pytest.mark.parametrize("block_size", [32, 256])
def test_attention_follows_tables_of_larger_blocks(kernels, reference, block_size):
    steps = [(block_size + 3, 2), (1, 20)]
    check_attention(kernels, reference, Heads(2, 2, 32), steps, block_size=block_size)


@pytest.mark.parametrize("window", [1, 16, 37])
def test_a_window_hides_older_positions_and_their_released_blocks(kernels, reference, window):
    steps = [(90, 3), (1, 30), (45, 1), (1, 1)]
    check_attention(kernels, reference, Heads(2, 1, 32), steps, window=window)


def test_queries_and_keys_are_normed_before_the_rotation(kernels, reference):
    norms = 1 + torch.randn(2, 64) / 4
    check_attention(kernels, reference, Heads(4, 2, 64), [(19,), (1,)], norms=norms)


def test_padding_tokens_and_sequences_disturb_nothing(kernels, reference):
    check_attention(kernels, reference, Heads(4, 2, 32), [(17, 2, 1), (1, 1, 0)], padding=3)


def test_copied_blocks_serve_like_their_sources(kernels):
    heads = Heads(4, 2, 32)
    rows = random_qkv(21, heads, kernels.dtype)
    paged = PagedSequences(kernels, heads, [rows, rows])
    paged.feed((20, 0))
    paged.cache[0, paged.tables[0]] = 7
    kernels.copy_blocks(paged.cache, ints(list(zip(*paged.tables, strict=True)), kernels.device))
    paged.fed = [20, 20]
    assert_close(*paged.feed((1, 1)))
    assert (paged.cache[0, paged.tables[1]] == 7).all()
    assert paged.cache[:, paged.spare :].isnan().all()


@pytest.mark.parametrize("heads", [Heads(3, 3, 32), Heads(4, 2, 64)], ids=str)
def test_no_token_attends_across_segments(kernels, reference, heads):
    starts = [0, *accumulate([1, 18, 0, 64, 105])]
    qkv = random_qkv(starts[-1], heads, kernels.dtype).float()
    expected = torch.empty(starts[-1], heads.queries * heads.size)
    out = blank(kernels, *expected.shape)
    kernels.segment_attention(placed(kernels, qkv), heads, 0.2, ints(starts, kernels.device), out)
    reference.segment_attention(qkv, heads, 0.2, ints(starts), expected)
    assert_result(out, expected)


@pytest.mark.parametrize(("before", "after", "biased"), [(999, 0, False), (7, 9, True)])
def test_a_query_sees_as_far_as_it_reaches(kernels, reference, before, after, biased):
    heads, starts = Heads(4, 2, 24), [0, *accumulate([1, 18, 0, 140])]
    qkv = random_qkv(starts[-1], heads, kernels.dtype).float()
    bias = values(torch.float32, 4, 2 * 139 + 1) if biased else None
    expected = torch.empty(starts[-1], heads.queries * heads.size)
    reference.segment_attention(
        qkv, heads, 0.2, ints(starts), expected, AttentionWindow(before, after, bias)
    )
    out = blank(kernels, *expected.shape)
    window = AttentionWindow(before, after, bias.to(kernels.device) if biased else None)
    arguments = placed(kernels, qkv), heads, 0.2, ints(starts, kernels.device)
    kernels.segment_attention(*arguments, out, window)
    assert_result(out, expected)


def test_a_recording_replays_on_new_contents(kernels):
    weight, tokens = values(kernels.weight_dtype, 48, 32), ints([0, 0, 0], kernels.device)
    table, hidden, out = kernels.pack(weight), blank(kernels, 3, 32), blank(kernels, 3, 48)

    def launches():
        kernels.embed(tokens, table, 1.0, hidden)
        kernels.linear(hidden, table, out)

    replay = kernels.record(launches)
    for chosen in ([5, 47, 1], [9, 9, 30]):
        tokens.copy_(ints(chosen))
        replay()
        assert_result(out, weight[chosen] @ weight.T)

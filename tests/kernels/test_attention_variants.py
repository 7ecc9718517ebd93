"""Rotations, sinks, latent heads and int8 caches, against attention written out in full."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from prefixserve.kernels.interface import HeadNorms, Heads, Rotation
from support.backends import CUDA, ON_GPU, assert_close, backend
from support.paged import PagedSequences, random_qkv, rotary_table

BACKENDS = [f"{CUDA}-float16", *([] if ON_GPU else ["cpu-bfloat16", "reference-float32"])]
STEPS = [(70, 3), (1, 19), (1, 1)]
PLAIN, LATENT = Heads(6, 2, 48), Heads(5, 1, 56, latent=40)
VARIANTS = {
    "partial": (PLAIN, {"turned": 16}),
    "unaligned neighbours": (PLAIN, {"turned": 22, "neighbours": True}),
    "no rotary, sinks, a window": (PLAIN, {"turned": 0, "sinks": True, "window": 20}),
    "norms, scaled queries": (PLAIN, {"turned": 32, "normed": True, "scaled": True}),
    "heads of 512": (Heads(2, 1, 512), {"turned": 512}),
    "latent": (LATENT, {"turned": 16, "neighbours": True}),
    "unaligned latent": (Heads(3, 1, 34, latent=28), {"turned": 6}),
}


def as_bytes(x):
    scale = x.abs().amax(-1, keepdim=True) / 127
    return (x / scale).round() * scale


def written_out(rows, heads, rotation, norms, sinks, window, rounded):
    count, cuts = len(rows), [heads.queries, heads.queries + heads.kv]
    q, k, v = rows.float().view(count, -1, heads.size).tensor_split(cuts, 1)
    if norms is not None:
        q, k, v = (F.rms_norm(x, w.shape, w, 1e-6) for x, w in zip((q, k, v), norms, strict=True))
    q, k = q.clone(), k.clone()
    if pairs := rotation.pairs:
        turn = torch.complex(*rotation.table[:count, None].chunk(2, -1))
        low = torch.arange(pairs) * (2 if rotation.neighbours else 1)
        high = low + (1 if rotation.neighbours else pairs)
        for x in (q, k):
            turned = torch.complex(x[..., low], x[..., high]) * turn
            x[..., low], x[..., high] = turned.real, turned.imag
    if rotation.query_scales is not None:
        q *= rotation.query_scales[:count, None, None]
    if heads.latent:
        v = rounded(k[..., -heads.latent :])
        k = torch.cat([rounded(k[..., : -heads.latent]), v], -1)
    else:
        k, v = rounded(k), rounded(v)
    k, v = (x.repeat_interleave(heads.queries // heads.kv, 1) for x in (k, v))
    distance = torch.arange(count)[:, None] - torch.arange(count)
    weights = (torch.einsum("thd,shd->hts", q, k) * heads.size**-0.5).exp()
    weights *= (distance >= 0) & (distance < (window or count))
    weights /= weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("hts,shd->thd", weights, v).flatten(1)


def check(kernels, heads, turned, neighbours=False, window=None, **present):
    def moved(x):
        return None if x is None else x.to(kernels.device)

    torch.manual_seed(0)
    sequences = [random_qkv(sum(n), heads, kernels.dtype) for n in zip(*STEPS, strict=True)]
    table = rotary_table(80, turned) if turned else None
    scales = torch.rand(80) + 0.5 if present.get("scaled") else None
    norms = torch.rand(3, heads.size) + 0.5 if present.get("normed") else None
    sinks = torch.randn(heads.queries) * 3 if present.get("sinks") else None
    rotation, in_bytes = Rotation(table, neighbours, scales), kernels.cache_dtype == torch.int8

    paged = PagedSequences(kernels, heads, sequences, window=window)
    paged.rotation = replace(rotation, table=moved(table), query_scales=moved(scales))
    paged.sinks = moved(sinks)
    if norms is not None:
        paged.norms = HeadNorms(*moved(norms[:2]), 1e-6, moved(norms[2]))
    fed = [paged.feed(counts, padding=1).split(counts) for counts in STEPS]
    for rows, ours in zip(sequences, zip(*fed, strict=True), strict=True):
        rounded = as_bytes if in_bytes else torch.clone
        expected = written_out(rows, heads, rotation, norms, sinks, window, rounded)
        # A value that lies between two bytes may round to the other one.
        assert_close(torch.cat(ours), expected, torch.bfloat16 if in_bytes else torch.float16)
    for untouched in (paged.cache[0], paged.cache[1, paged.spare :]):
        assert (untouched.view(torch.int8) == -1).all()


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_attention_matches_its_definition(name, variant):
    heads, options = VARIANTS[variant]
    check(backend(name), heads, **options)


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("variant", list(VARIANTS)[2:4] + list(VARIANTS)[5:])
def test_an_int8_cache_attends_to_keys_and_values_as_rounded(name, variant):
    heads, options = VARIANTS[variant]
    if options["turned"]:  # rounded to float16 first, many keys would become other bytes
        name = name.replace("-float16", "-float32")
    check(backend(f"{name}-int8"), heads, **options)


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("size", [24, 13])
def test_operations_on_heads_skip_the_gaps_between_them(name, size):
    kernels = backend(name)
    x, out = (torch.randn(9, 5, n * size).to(kernels.device, kernels.dtype) for n in (2, 3))
    weights = torch.randn(5, size, size).bfloat16().float()
    first, second = x.float().cpu().chunk(2, 2)
    expected = [first, out.float().cpu()[..., size:-size] * second.sigmoid()]
    expected.append(torch.einsum("thi,hoi->tho", second, weights))
    kernels.copy_heads(x[..., :size], out[..., :size])
    kernels.gate_heads(x[..., size:], out[..., size:-size])
    stack = kernels.stack(map(kernels.pack, weights), 5)
    kernels.linear_heads(x[..., size:], stack, out[..., -size:])
    assert_close(out, torch.cat(expected, 2))


@pytest.mark.parametrize("name", BACKENDS)
def test_scaled_sums_and_capped_logits(name):
    kernels = backend(name)
    x, y = torch.randn(2, 3, 1100).to(kernels.device, kernels.dtype)
    expected = x.float() * 0.22 - y.float() * 3
    kernels.add_scaled(x, 0.22, y, y, -3)
    assert_close(y, expected)
    logits = torch.cat([torch.randn(2, 321) * 40, torch.tensor([[1e30], [-1e30]])], 1)
    capped = logits.to(kernels.device, copy=True)
    kernels.soft_cap(capped, 30)
    torch.testing.assert_close(capped.cpu(), 30 * (logits / 30).tanh(), atol=2e-5, rtol=0)

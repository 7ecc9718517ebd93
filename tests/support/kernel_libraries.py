"""Stand-ins for the optional kernel libraries: plain torch, behind the real names."""

import sys
from collections import Counter
from types import ModuleType

import torch

from prefixserve.kernels.cuda.libraries import installed_libraries


def _attention(q, k, v, scale, causal, soft_cap):
    """Operands are `[..., tokens, heads, size]`. The causal mask is aligned with the last key."""
    assert q.dtype == k.dtype == v.dtype != torch.float32
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    k, v = (each.repeat_interleave(q.shape[-2] // k.shape[-2], -2).float() for each in (k, v))
    scores = torch.einsum("...qhd,...khd->...hqk", q.float(), k) * (scale or q.shape[-1] ** -0.5)
    if soft_cap:
        scores = (scores / soft_cap).tanh() * soft_cap
    if causal:
        count, length = scores.shape[-2:]
        later = scores.new_ones(count, length, dtype=torch.bool).triu(length - count + 1)
        scores = scores.masked_fill(later, -torch.inf)
    return torch.einsum("...hqk,...khd->...qhd", scores.softmax(-1), v).to(q.dtype)


def flash_attn_func(q, k, v, *, softmax_scale=None, causal=False, softcap=0.0):
    assert q.ndim == 4
    return _attention(q, k, v, softmax_scale, causal, softcap)


def single_prefill_with_kv_cache(q, k, v, *, causal=False, sm_scale=None, logits_soft_cap=None):
    assert q.ndim == 3
    return _attention(q, k, v, sm_scale, causal, logits_soft_cap)


def chunk_gated_delta_rule(
    q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False
):
    """Operands are `[batch, tokens, heads, size]`, and a state `[batch, heads, keys, values]`."""
    assert q.dtype == k.dtype == v.dtype != initial_state.dtype == torch.float32
    state, outputs = initial_state, []
    for at in range(q.shape[1]):
        query, key, value = (each[:, at, :, None].float() for each in (q, k, v))
        state = state * g[:, at, :, None, None].exp()
        state = state + key.mT @ ((value - key @ state) * beta[:, at, :, None, None])
        outputs.append((query @ state)[:, :, 0] * scale)
    return torch.stack(outputs, 1).to(q.dtype), state if output_final_state else None


# {name: (distribution, module, function)}
LIBRARIES = {
    "FlashAttention 3": ("flash_attn_3", "flash_attn_interface", flash_attn_func),
    "FlashAttention 2": ("flash_attn", "flash_attn", flash_attn_func),
    "FlashInfer": ("flashinfer_python", "flashinfer", single_prefill_with_kv_cache),
    "flash-linear-attention": ("fla_core", "fla.ops.gated_delta_rule", chunk_gated_delta_rule),
}


class Installer:
    """Installs stand-ins until `monkeypatch` is undone, and counts the calls to each."""

    def __init__(self, folder, monkeypatch):
        self._folder = folder
        self._monkeypatch = monkeypatch
        self.calls = Counter()

    def install(self, name, fault=lambda result: result):
        """`fault` spoils each result. With None, the library cannot be imported."""
        distribution, path, function = LIBRARIES[name]

        def call(*operands, **options):
            self.calls[name] += 1
            return fault(function(*operands, **options))

        metadata = self._folder / name / f"{distribution}-1.0.dist-info"
        metadata.mkdir(parents=True)
        (metadata / "METADATA").write_text(f"Name: {distribution}\nVersion: 1.0\n")
        module = ModuleType(path)
        setattr(module, function.__name__, call)
        self._monkeypatch.syspath_prepend(metadata.parent)
        self._monkeypatch.setitem(sys.modules, path, module if fault else None)
        installed_libraries.cache_clear()

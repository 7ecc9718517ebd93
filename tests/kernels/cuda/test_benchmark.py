"""The GPU benchmark has to work the first time it meets a card, so its logic runs here."""

import importlib
import json
import sys
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from gpu_kit.events import EVENTS_VARIABLE
from gpu_kit.plan import FEATURES, MODELS
from support.backends import CUDA, ON_GPU, backend


@pytest.fixture
def bench():
    return lambda name: importlib.import_module(f"bench.gpu.{name}")


@pytest.fixture
def results_of(monkeypatch, tmp_path):
    def run(report, *arguments):
        with monkeypatch.context() as patch:
            patch.setenv(EVENTS_VARIABLE, str(tmp_path / "events"))
            report(*arguments)
        return [
            json.loads(line)["result"] for line in (tmp_path / "events").read_text().splitlines()
        ]

    return run


@pytest.fixture
def run_part(bench, results_of):
    features, cuda = bench("features"), backend(f"{CUDA}-float16")
    assert tuple(features.PARTS) == FEATURES

    def run(part, kernels_with=None):
        kernels_with = kernels_with or partial(type(cuda), cuda.dtype, cuda.gpu)
        case = features.shrunk(MODELS["8b"]), features.TINY_SIZES
        return results_of(features.PARTS[part], kernels_with, *case)

    return run


@pytest.mark.parametrize("model, kernels", [("8b", 14), ("experts", 9), ("hybrid", 13)])
def test_the_benchmark_reports_every_step_kernel_and_kind_of_sampling(
    model, kernels, bench, results_of, capsys
):
    gpu = bench("steps")
    _, *timed = results_of(gpu.report_tiny, backend(f"{CUDA}-float16"), {model: MODELS[model]})
    lines = capsys.readouterr().out.splitlines()
    assert sum("decode, 2 x 5" in line for line in lines) == 1 + kernels
    assert sum("prefill, 8" in line for line in lines) == 1 + kernels
    assert sum("met" in line or "MISSED" in line for line in lines) == 2 + 2 * len(gpu.SAMPLING)
    assert len(timed) == 2 * (1 + kernels) + 2 * len(gpu.SAMPLING)
    assert all(result["s"] > 0 for result in timed)


def test_each_variant_is_timed_in_each_kind_of_step(run_part):
    def on_the_host(cache_dtype, _):  # twenty cases would take long under emulation
        return backend("reference-float32" + "-int8" * bool(cache_dtype))

    results = run_part("steps", None if ON_GPU else on_the_host)
    assert len({(each["variant"], each["step"]) for each in results}) == 8 * 4
    assert {each["of_plain"] for each in results if each["variant"] == "plain"} == {1}


def test_copies_are_timed_both_ways(run_part):
    cases = [(each["copy"], each["tokens"]) for each in run_part("copies")]
    assert cases == [(way, n) for n in (16, 32) for way in ("to the host", "to the card")]


def unpaged_attention(q, k, v, query_starts, key_starts, most_queries, most_keys, causal):
    """As FlashAttention documents `flash_attn_varlen_func`."""
    results = []
    for own, seen in zip(*(pairwise(s.tolist()) for s in (query_starts, key_starts)), strict=True):
        scores = torch.einsum("thd,shd->hts", q[slice(*own)].float(), k[slice(*seen)].float())
        hidden = torch.ones_like(scores).bool().triu(1 + scores.shape[2] - scores.shape[1])
        weights = (scores * q.shape[2] ** -0.5).masked_fill(hidden & causal, -torch.inf).softmax(2)
        results.append(torch.einsum("hts,shd->thd", weights, v[slice(*seen)].float()))
    return torch.cat(results).to(q.dtype)


def test_a_peer_is_timed_only_if_it_is_installed_and_agrees(run_part, bench, monkeypatch, capsys):
    def wrong(q, *_, **__):
        return torch.ones_like(q)

    for name, attend in ("flash_attn", unpaged_attention), ("flash_attn_interface", wrong):
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(flash_attn_varlen_func=attend))
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    monkeypatch.setattr(bench("attention"), "device_seconds", lambda *_: 1.0)
    outcomes = {(each["attention"], "s" in each) for each in run_part("attention")}
    timed = {(name, True) for name in ("ours", "ours, batch_invariant", "FlashAttention 2")}
    assert outcomes == timed | {("FlashAttention 3", False)}
    assert "FlashInfer is not measured" in capsys.readouterr().out


def test_the_benchmark_times_steps_with_a_head(run_part):
    variants = {result["variant"] for result in run_part("heads")}
    assert variants == {"no head", "a head that does not draft", "3 drafts for each row"}

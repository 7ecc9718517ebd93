"""The GPU benchmark has to work the first time it meets a card, so its logic runs here."""

import importlib
from pathlib import Path

from prefixserve.workers import assembly
from support.backends import CUDA, backend
from support.fake_runner import FixedCosts

TINY = {
    "vocab_size": 400,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}


def test_the_benchmark_reports_every_step_kernel_and_kind_of_sampling(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    monkeypatch.setattr(assembly, "calibrate", lambda *_: FixedCosts())
    bench = importlib.import_module("gpu")
    sizes = bench.Sizes((2,), 5, prefill=8, drafts=1, rounds=1, stream_bytes=4096, matrix_side=16)
    bench.report(backend(f"{CUDA}-float16"), {"tiny": TINY}, sizes)
    lines = capsys.readouterr().out.splitlines()
    assert sum("decode, 2 x 5" in line for line in lines) == 1 + 9
    assert sum("prefill, 8" in line for line in lines) == 1 + 9
    assert sum("met" in line or "MISSED" in line for line in lines) == 2 + 2 * len(bench.SAMPLING)

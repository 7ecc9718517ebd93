"""The GPU benchmark has to work the first time it meets a card, so its logic runs here."""

import importlib
import json
from pathlib import Path

import pytest

from gpu_kit.events import EVENTS_VARIABLE
from support.backends import CUDA, backend


@pytest.mark.parametrize("model, kernels", [("8b", 14), ("experts", 9), ("hybrid", 13)])
def test_the_benchmark_reports_every_step_kernel_and_kind_of_sampling(
    model, kernels, monkeypatch, capsys, tmp_path
):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    bench = importlib.import_module("gpu")
    with monkeypatch.context() as patch:
        patch.setenv(EVENTS_VARIABLE, str(tmp_path / "events"))
        bench.report_tiny(backend(f"{CUDA}-float16"), {model: bench.MODELS[model]})
    lines = capsys.readouterr().out.splitlines()
    assert sum("decode, 2 x 5" in line for line in lines) == 1 + kernels
    assert sum("prefill, 8" in line for line in lines) == 1 + kernels
    assert sum("met" in line or "MISSED" in line for line in lines) == 2 + 2 * len(bench.SAMPLING)
    events = map(json.loads, (tmp_path / "events").read_text().splitlines())
    _, *timed = (event["result"] for event in events)
    assert len(timed) == 2 * (1 + kernels) + 2 * len(bench.SAMPLING) and all(
        r["s"] > 0 for r in timed
    )

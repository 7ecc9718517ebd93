"""The self-test passes correct kernels, and names those with a planted fault."""

import json
from unittest import mock

import pytest
import torch
import typer
from typer.testing import CliRunner

from prefixserve.configs.engine import EngineSettings
from prefixserve.deploy.cli.selftest import selftest
from prefixserve.kernels.cpu.backend import CpuKernels
from prefixserve.kernels.interface import BackendUnavailable
from prefixserve.workers.building.assembly import describe_models
from prefixserve.workers.building.selftest import start
from prefixserve.workers.building.selftest.cases import default_cases
from prefixserve.workers.building.selftest.checking import check
from prefixserve.workers.building.start_cache import StartCache
from prefixserve.workers.runner.replay import Buckets
from prefixserve.workers.runner.runner import ModelRunner
from support.backends import CUDA, ON_GPU, backend
from support.emulator import emulated_kernels
from support.engines import make_engine
from support.quantised import random_quantised


def cases_of(operation):
    return [case for case in default_cases() if case.operation == operation]


def run_command(*words, device="cpu"):
    app = typer.Typer()
    app.command()(selftest)
    return CliRunner().invoke(app, ["--device", device, *map(str, words)], catch_exceptions=False)


def test_the_command_checks_and_times_this_machine(tmp_path):
    outcome = run_command("--output", tmp_path / "report.json", device="cuda" if ON_GPU else "cpu")
    print(outcome.output)  # for the GPU kit's log
    report = json.loads((tmp_path / "report.json").read_text())
    assert outcome.exit_code == 0 and report["passed"], outcome.output
    assert len(report["results"]) == len(default_cases())
    assert all(each["seconds"] > 0 < each["share_of_limit"] for each in report["results"])


def test_the_command_names_the_one_wrong_kernel_of_a_model(tiny_model, tmp_path):
    with mock.patch.object(CpuKernels, "activate", lambda self, x, kind, out, up: out.zero_()):
        outcome = run_command(tiny_model, "--output", tmp_path / "report.json")
    results = json.loads((tmp_path / "report.json").read_text())["results"]
    assert [each["operation"] for each in results if each["failure"]] == ["activate"]
    assert outcome.exit_code == 1 and "FAILED: its result differs" in outcome.output


def launch_error(out):
    raise RuntimeError("CUDA_ERROR_LAUNCH_FAILED")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda out: out[-1, -1].add_(1), "differs from the reference"),
        (lambda out: out[3, 5].fill_(torch.nan), "NaN"),
        (launch_error, "CUDA_ERROR_LAUNCH_FAILED"),
    ],
    ids=["wrong", "nan", "launch"],
)
def test_a_planted_fault_stops_every_start_and_is_named(fault, message, tmp_path, monkeypatch):
    kernels = backend(f"{CUDA}-bfloat16")
    cases = cases_of("rms_norm")
    assert check(kernels, cases[0]).failure is None
    rms_norm = kernels.rms_norm
    monkeypatch.setattr(kernels, "rms_norm", lambda *args: rms_norm(*args) or fault(args[3]))
    for _ in range(2):
        with pytest.raises(BackendUnavailable, match=rf"kernel rms_norm \(width 1024\).*{message}"):
            start.check_once(kernels, cases, StartCache(tmp_path, 1 << 20))


def test_a_pass_is_remembered_until_the_driver_changes(monkeypatch):
    entries = {}
    cache = mock.Mock(read=entries.get, write=entries.__setitem__)
    monkeypatch.setattr(start, "check", mock.Mock(wraps=check))
    for driver, checks in [("580", 1), ("580", 1), ("590", 2)]:
        monkeypatch.setattr(start, "describe_backend", lambda _, driver=driver: {"driver": driver})
        start.check_once(backend("reference"), cases_of("rms_norm"), cache)
        assert start.check.call_count == checks


def test_a_graph_that_replays_wrongly_stops_the_start(tiny_model, monkeypatch):
    kernels = backend("reference")
    built = make_engine(tiny_model, kernels).runner

    def runner():
        return ModelRunner(built.decoder, built.capacity, Buckets((2,), (8,)))

    start.check_graph(runner())
    monkeypatch.setattr(kernels, "record", lambda launches: lambda: built.decoder.hidden.zero_())
    with pytest.raises(BackendUnavailable, match="replayed CUDA graph of 8 tokens differs"):
        start.check_graph(runner())


def test_a_start_checks_each_quantised_format_that_was_packed(tiny_model, monkeypatch):
    kernels = emulated_kernels(torch.bfloat16)
    for shape in ("q4_k", "q4_k", "gptq"):
        kernels.pack(random_quantised(shape, 4, 256))
    [(_, model)] = describe_models(EngineSettings(model=tiny_model))
    monkeypatch.setattr(start, "check_once", mock.Mock())
    start.check_decoders([mock.Mock(kernels=kernels, model=model)], False, None)
    quantised = [case for case in start.check_once.call_args.args[1] if case.quantised]
    assert len(quantised) == 4  # two formats, each in decoding and in prefill
    assert [check(backend("cpu-bfloat16"), case).failure for case in quantised] == [None] * 4

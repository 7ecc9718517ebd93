import shutil

import pytest
import torch

from prefixserve.configs.engine import EngineSettings
from prefixserve.kernels.cpu.backend import CpuKernels
from prefixserve.kernels.cpu.build import compiler, instruction_sets
from prefixserve.workers.building.assembly import build_engine
from support.checkpoints import save_tiny_model


def identity(model, **settings):
    settings = {"device": "cpu", "threads": 1, "kv_cache_gb": 0.01} | settings
    return build_engine(EngineSettings(model=str(model), **settings)).worker_info.worker_identity


def test_a_workers_identity_changes_with_what_can_change_its_kv_and_nothing_else(
    tiny_model, tmp_path
):
    first = identity(tiny_model).describe()

    def changed(model=tiny_model, **settings):
        return {key for key, _ in identity(model, **settings).describe().items() - first.items()}

    copy = shutil.copytree(tiny_model, tmp_path / "copy")
    assert changed(copy, threads=2, kv_cache_gb=0.02, max_step_tokens=64) == set()
    assert changed(save_tiny_model(copy, seed=1)) == {"model"}
    assert changed(block_size=32) == {"block_size", "layout"}
    assert changed(dtype="bfloat16", cpu_products="float32") == {"dtype", "kv_dtype"}
    assert changed(device="reference") >= {"backend", "kernel_version", "layout"}
    rounds = CpuKernels(torch.bfloat16, 1, round_inputs=True).rounds_inputs
    assert ("products" in changed(dtype="bfloat16", cpu_products="bfloat16")) == rounds
    assert ("products" in changed(dtype="bfloat16")) == rounds  # The default is the fast way.


def test_the_instruction_set_is_the_one_compiled_for(monkeypatch):
    if "x86_64" not in instruction_sets():
        pytest.skip("the flag is for x86")
    monkeypatch.setenv("CXX", f"{compiler()[0]} -march=haswell")
    assert instruction_sets() == ["avx2", "f16c", "fma", "x86_64"]

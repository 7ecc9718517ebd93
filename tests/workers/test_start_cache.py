"""The start cache gives the same answers as a start without it, whatever state it is in."""

import errno
import gc
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch

from prefixserve.configs.keys import ConfigError
from prefixserve.kernels.cpu import memory
from prefixserve.kernels.cpu.backend import CpuKernels
from prefixserve.kernels.exchange import Rank
from prefixserve.workers.building import assembly, shared_weights
from prefixserve.workers.building.start_cache import FOLDER_VARIABLE, SIZE_VARIABLE, StartCache
from prefixserve.workers.engine import warmup
from prefixserve.workers.models.checkpoint import ModelError
from support.checkpoints import save_tiny_model
from support.engines import make_engine
from support.gguf_files import quick_engine
from support.gguf_samples import sample
from support.quantised_checkpoints import save_quantised
from support.ranks import all_logits

QUICK = {"max_step_tokens": 12, "max_context_tokens": 64}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path / "cache"))
    monkeypatch.setenv(SIZE_VARIABLE, "1")
    monkeypatch.setattr("prefixserve.workers.building.start_cache._FREE_SHARE", 0)
    return StartCache.open()


def entries(cache):
    return sorted(path for path in cache.folder.iterdir() if path.suffix != ".lock")


def start(model, **settings):
    """Return an engine, and how many matrices its start packed."""
    with mock.patch.object(CpuKernels, "pack", autospec=True, side_effect=CpuKernels.pack) as pack:
        return quick_engine(model, **QUICK | settings), pack.call_count


def answer(engine):
    return all_logits(engine, seed=1)


def answer_without_cache(model, **settings):
    with mock.patch.dict(os.environ, {SIZE_VARIABLE: "0"}):
        return answer(start(model, **settings)[0])


MODELS = {
    "biases": lambda folder: save_tiny_model(folder, "qwen2", dtype=torch.bfloat16),
    "experts": lambda folder: save_tiny_model(folder, "mixtral"),
    "reordered inputs": lambda folder: save_quantised(
        save_tiny_model(folder / "plain"), folder / "quantised", "GPTQ with act-order"
    )[0],
    "gguf": lambda folder: sample().write(folder / "model.gguf"),
}


@pytest.mark.parametrize("kind", MODELS)
def test_a_second_start_packs_nothing_and_answers_the_same(cache, tmp_path, kind):
    model = MODELS[kind](tmp_path)
    expected = answer_without_cache(model)
    assert not entries(cache)
    (first, first_packed), (second, second_packed) = start(model), start(model)
    assert first_packed > 0 and second_packed == 0
    assert answer(first) == answer(second) == expected


def test_workers_that_start_together_pack_once_and_map_one_file(cache, tiny_model):
    with (
        mock.patch.object(shared_weights, "_encode", wraps=shared_weights._encode) as encode,
        ThreadPoolExecutor(2) as threads,
    ):
        [(checkpoint, model)] = assembly.describe_models(assembly.EngineSettings(model=tiny_model))
        arguments = checkpoint, model, CpuKernels(torch.float32, 1), 4, None, None, cache
        decoders = list(threads.map(lambda _: assembly.load_decoder(*arguments), range(2)))
    [entry] = entries(cache)
    maps = [each for each in psutil.Process().memory_maps(False) if each.path == str(entry)]
    assert encode.call_count == 1 and len(maps) == len(decoders)
    assert all(each.anonymous == 0 for each in maps)  # No page has been copied.


@pytest.mark.parametrize(
    ("setting", "huge_bytes", "is_copied"),
    [("[madvise] never", 0, True), ("[madvise] never", 1 << 30, False), ("[never]", 0, False)],
)
def test_weights_are_copied_if_only_a_copy_gets_huge_pages(
    cache, tiny_model, tmp_path, monkeypatch, setting, huge_bytes, is_copied
):
    (tmp_path / "setting").write_text(setting)
    monkeypatch.setattr(memory, "_HUGE_PAGE_SETTING", tmp_path / "setting")
    monkeypatch.setattr(memory, "_huge_bytes", lambda _: huge_bytes)
    monkeypatch.setattr(memory, "_FEW_BYTES", 0)
    engine, _ = start(tiny_model, quantization="q8_0")
    mapped = {Path(each.path) for each in psutil.Process().memory_maps()}
    assert mapped.isdisjoint(entries(cache)) == is_copied
    assert answer(engine) == answer_without_cache(tiny_model, quantization="q8_0")


def test_each_rank_has_an_entry_of_its_own(cache, tiny_model):
    [(checkpoint, model)] = assembly.describe_models(assembly.EngineSettings(model=tiny_model))
    for index in (0, 1, 0):
        exchange = SimpleNamespace(rank=Rank(index, 2))
        arguments = checkpoint, model, CpuKernels(torch.float32, 1), 4, None, exchange
        cached = assembly.load_decoder(*arguments, cache).layers[0].modules()
        packed = assembly.load_decoder(*arguments).layers[0].modules()
        pairs = [(a, b) for a, b in zip(cached, packed, strict=True) if hasattr(a, "matrix")]
        assert pairs and all(torch.equal(a.matrix.data, b.matrix.data) for a, b in pairs)
    assert len(entries(cache)) == 2


def test_other_weights_or_settings_are_a_miss(cache, tiny_model, tmp_path):
    model = Path(shutil.copytree(tiny_model, tmp_path / "model"))
    start(model)
    for settings in ({"quantization": "q8_0"}, {"dtype": "bfloat16"}):
        engine, packed = start(model, **settings)
        assert packed and answer(engine) == answer_without_cache(model, **settings)
    with mock.patch.object(shared_weights, "CODE", "upgraded"):
        assert start(model)[1]

    weights = model / "model.safetensors"
    before = weights.stat()
    shutil.copyfile(Path(save_tiny_model(tmp_path / "other", seed=1), weights.name), weights)
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert answer(start(model)[0]) == answer_without_cache(model)


def test_weights_that_change_while_they_are_packed_are_not_stored(cache, tiny_model, tmp_path):
    model = Path(shutil.copytree(tiny_model, tmp_path / "model"))
    pack = CpuKernels.pack

    def touch_and_pack(*arguments):
        os.utime(model / "model.safetensors", (0, 0))
        return pack(*arguments)

    with mock.patch.object(CpuKernels, "pack", touch_and_pack), pytest.raises(ModelError):
        quick_engine(model)
    assert not entries(cache)


def test_a_damaged_entry_is_made_again(cache, tiny_model):
    expected = answer(start(tiny_model)[0])
    gc.collect()
    [entry] = entries(cache)
    entry.write_bytes(b"\xff" * 8 + entry.read_bytes()[8:])
    engine, packed = start(tiny_model)
    assert packed and answer(engine) == expected
    assert start(tiny_model)[1] == 0


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:5],
        lambda data: data[:-1],
        lambda data: data + b"\0",
        lambda data: data[: 5 << 20] + b"?" + data[(5 << 20) + 1 :],
    ],
)
def test_every_byte_of_an_entry_is_checked(cache, damage):
    pieces = [b"a" * (3 << 20), b"", b"b" * (3 << 20)]
    assert cache.write("aa", list(map(memoryview, pieces)))
    assert bytes(cache.read("aa")) == b"".join(pieces)
    shutil.copy(cache.folder / "aa", cache.folder / "bb")
    assert cache.read("bb") is None
    (cache.folder / "aa").write_bytes(damage((cache.folder / "aa").read_bytes()))
    assert cache.read("aa") is None


def test_a_failing_folder_is_a_miss(cache, tiny_model, monkeypatch):
    expected = answer_without_cache(tiny_model)
    with mock.patch("os.replace", side_effect=OSError(errno.ENOSPC, "No space left")):
        assert answer(start(tiny_model)[0]) == expected
    assert not entries(cache)
    monkeypatch.setenv(FOLDER_VARIABLE, f"{tiny_model}/config.json")
    assert answer(start(tiny_model)[0]) == expected


def test_the_cache_is_private(cache):
    cache.write("aa", [memoryview(b"weights")])
    assert {path.stat().st_mode & 0o077 for path in (cache.folder, *entries(cache))} == {0}
    (cache.folder / "aa").chmod(0o666)
    assert cache.read("aa") is None
    cache.folder.chmod(0o777)
    assert StartCache.open() is None


def test_the_least_recently_used_entry_that_is_not_mapped_makes_room(cache):
    cache = StartCache(cache.folder, 3500)
    for age, key in enumerate(["mapped", "read", "old"]):
        cache.write(key, [memoryview(bytes(1000))])
        os.utime(cache.folder / key, (age, age))
    mapped = cache.read("mapped")
    os.utime(cache.folder / "mapped", (0, 0))
    cache.read("read")
    assert cache.write("new", [memoryview(bytes(1000))])
    assert not cache.write("too large", [memoryview(bytes(3000))])
    assert [path.name for path in entries(cache)] == ["mapped", "new", "read"]
    assert bytes(mapped) == bytes(1000)


@pytest.mark.parametrize("size", ["-1", "nan", "inf", "20GB"])
def test_a_bad_size_is_named(monkeypatch, size):
    monkeypatch.setenv(SIZE_VARIABLE, size)
    with pytest.raises(ConfigError, match=f"{SIZE_VARIABLE} is '{size}'"):
        StartCache.open()


def test_steps_are_timed_once_a_day_for_each_setting(cache, tiny_model):
    with mock.patch.object(warmup, "_time_steps", wraps=warmup._time_steps) as timed:
        first, second = (make_engine(tiny_model, **QUICK) for _ in range(2))
        assert timed.call_count == 1 and answer(first) == answer(second)
        make_engine(tiny_model, **QUICK, kv_cache_gb=0.01)
        assert timed.call_count == 2
        with mock.patch("time.time", return_value=time.time() + 25 * 3600):
            make_engine(tiny_model, **QUICK)
        assert timed.call_count == 3

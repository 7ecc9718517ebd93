import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from prefixserve.kernels.choice import load_kernels
from prefixserve.kernels.cpu import build


@pytest.fixture
def source(tmp_path, monkeypatch):
    """The only source of a library that is quick to compile, into an empty cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(build, "SOURCES", tmp_path / "csrc")
    build.SOURCES.mkdir()
    path = build.SOURCES / "answer.cpp"
    path.write_text('extern "C" __attribute__((visibility("default"))) int answer() { return 1; }')
    return path


def answer(_=None):
    return build.load_library("float").answer()


def test_workers_that_start_together_compile_once(source, tmp_path, monkeypatch):
    log, wrapper = tmp_path / "calls", tmp_path / "compiler.sh"
    wrapper.write_text(f'echo "$@" >> {log}\nexec {shlex.join(build.compiler())} "$@"\n')
    monkeypatch.setenv("CXX", f"sh {wrapper}")
    with ThreadPoolExecutor(4) as workers:
        assert list(workers.map(answer, range(4))) == [1] * 4
    assert log.read_text().count("-shared") == 1


def test_a_changed_source_or_compiler_is_compiled_again(source, monkeypatch):
    assert answer() == 1
    source.write_text(source.read_text().replace("return 1", "return __OPTIMIZE__ + 1"))
    assert answer() == 2
    monkeypatch.setenv("CXX", f"{build.compiler()[0]} -Danswer=renamed")
    assert build.load_library("float").renamed() == 2


def test_a_machine_without_a_usable_cache_folder_still_compiles(source, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(source))
    assert answer() == 1


def test_a_failed_compilation_shows_its_message_and_caches_nothing(source, tmp_path):
    source.write_text("#error out of cheese")
    with pytest.raises(build.BuildError, match="out of cheese"):
        answer()
    assert not list(tmp_path.rglob("*.so"))


@pytest.mark.parametrize(
    ("compiler", "reason"), [("", "found no C++ compiler"), ("missing-c++", "with missing-c++")]
)
def test_no_compiler_falls_back_to_the_reference_with_a_warning(
    tmp_path, monkeypatch, caplog, compiler, reason
):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CXX", compiler)
    assert load_kernels("cpu", torch.bfloat16, torch.get_num_threads()).name == "reference"
    assert [record.levelname for record in caplog.records if reason in record.message] == [
        "WARNING"
    ]

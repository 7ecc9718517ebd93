"""A tier that cannot be used at all stops no worker, and the operator reads of it once."""

import errno
import fcntl
import os
import sqlite3
import time
from contextlib import closing
from unittest import mock

import pytest

from prefixserve.workers.cache.tiers import failures
from prefixserve.workers.cache.tiers.disk import store
from prefixserve.workers.runner.page_copier import PageCopier
from support.engines import make_request, run
from support.tiered import disk_tier, tiered_engine

PROMPT = list(range(3, 68))


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def warnings(caplog):
    return [each.getMessage() for each in caplog.records if each.levelname == "WARNING"]


def serve(engine):
    [output] = run(engine, make_request(PROMPT, 3))
    return output.deltas[0].token_ids, output.prefill.cached_tokens


def serve_once(model, **settings):
    with closing((engine := tiered_engine(model, **settings)).tiers):
        return serve(engine)


@pytest.fixture(scope="module")
def expected(tiny_model):
    return serve_once(tiny_model)[0]


@pytest.fixture
def disk(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "TIDY_S", 0.005)
    return {"kv_disk": {"path": str(tmp_path / "kv")}}


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC])
def test_a_worker_starts_on_a_disk_that_refuses_writes_and_uses_it_when_it_recovers(
    tiny_model, disk, expected, caplog, code
):
    serve_once(tiny_model, **disk)
    with mock.patch.object(os, "chmod", side_effect=OSError(code, os.strerror(code))):
        engine = tiered_engine(tiny_model, **disk)
        assert serve(engine) == (expected, 0)
        wait_for(lambda: engine.stats.tiers["disk"].failures > 5)
    [line] = warnings(caplog)
    assert os.strerror(code) in line and disk["kv_disk"]["path"] in line

    wait_for(lambda: engine.tiers.poll() or len(disk_tier(engine).block_map[0]) == 4)
    engine.tiers.cache.clear()
    assert serve(engine) == (expected, 64)
    engine.tiers.close()


def test_a_path_that_is_no_folder_is_named_and_a_reset_has_nothing_to_clear(
    tiny_model, tmp_path, disk, expected, caplog
):
    (tmp_path / "kv").touch()
    with closing((engine := tiered_engine(tiny_model, **disk)).tiers):
        assert serve(engine) == (expected, 0)
        engine.tiers.reset(None).result(30)
    [line] = warnings(caplog)
    assert str(tmp_path / "kv") in line


def test_a_folder_that_never_opens_holds_up_no_start(
    tiny_model, tmp_path, disk, expected, caplog, monkeypatch
):
    serve_once(tiny_model, **disk)
    monkeypatch.setattr(store, "OPENING_S", 0.01)
    with open(tmp_path / "kv/v1/opening.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # as a frozen process would hold it
        engine = tiered_engine(tiny_model, **disk)
        assert serve(engine) == (expected, 0)
        assert "has not opened" in warnings(caplog)[0]
    engine.tiers.close()


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE entries SET part = 99",
        "UPDATE entries SET part = 'text', hash = id",
        "DROP TABLE journal; CREATE TABLE journal (other)",
    ],
)
def test_an_index_with_wrong_contents_is_a_miss(tiny_model, tmp_path, disk, expected, damage):
    serve_once(tiny_model, **disk)
    with closing(sqlite3.connect(tmp_path / "kv/v1/index.sqlite")) as index:
        index.executescript(damage)
    assert serve_once(tiny_model, **disk) == (expected, 0)


def test_a_host_tier_that_cannot_be_allocated_is_left_out(tiny_model, expected, caplog):
    allocate = PageCopier.allocate

    def only_a_little(self, kind, pages):
        if pages > 100:
            raise MemoryError("no room")
        return allocate(self, kind, pages)

    with mock.patch.object(PageCopier, "allocate", only_a_little):
        engine = tiered_engine(tiny_model, kv_host_gb=0.01)
    assert serve(engine) == (expected, 0) and "host" not in engine.stats.tiers
    [line] = warnings(caplog)
    assert "kv_host_gb" in line and "no room" in line


def test_blocks_are_not_written_while_there_is_no_memory_for_their_copies(
    tiny_model, disk, expected, caplog
):
    with closing((engine := tiered_engine(tiny_model, **disk)).tiers):
        with mock.patch.object(PageCopier, "allocate", side_effect=MemoryError("no room")):
            assert [serve(engine)[0] for _ in range(3)] == [expected] * 3
            engine.tiers.poll()
        assert not disk_tier(engine).unwritten
        serve(engine)
    [line] = warnings(caplog)
    assert "no room" in line
    assert serve_once(tiny_model, **disk) == (expected, 64)


def test_a_worker_without_a_size_leaves_a_larger_folder_as_it_is(tiny_model, disk):
    serve_once(tiny_model, kv_disk=disk["kv_disk"] | {"gb": 200})
    with closing((engine := tiered_engine(tiny_model, **disk)).tiers):
        assert engine.stats.tiers["disk"].bytes_total == 200 * 2**30


def test_a_failure_is_logged_again_only_after_it_has_stayed_away(monkeypatch, caplog):
    log, minutes = failures.FailureLog(), [*range(0, 600, 5), 620]
    monkeypatch.setattr(failures, "monotonic", iter([60 * each for each in minutes]).__next__)
    for minute in minutes:
        log.report("A peer failed", ConnectionError(f"at minute {minute}"))
    assert [line.split(".")[0] for line in warnings(caplog)] == [
        "A peer failed: at minute 0",
        "A peer failed: at minute 620",
    ]

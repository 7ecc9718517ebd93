"""The disk tier's folder: its format, size, lifetime and privacy, with processes that die in it."""

import hashlib
import os
import shutil
import signal
import sqlite3
import stat
import struct
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import xxhash

from prefixserve.workers.cache.tiers.checksum import PageChecksum
from prefixserve.workers.cache.tiers.disk import files, index
from prefixserve.workers.cache.tiers.disk.folder import Folder
from prefixserve.workers.common.protocol.hashing import CacheIdentity, WorkerIdentity

SIZE, COST = 5000, 8192 + 512
IDENTITY = WorkerIdentity(CacheIdentity("m", "f", 16), "cpu", "avx2", "1", "f", "f", "1x1")
CHECKSUM = PageChecksum(IDENTITY, [SIZE])


def page(number):
    return number.to_bytes(16), 0


def content(number):
    return np.random.default_rng(number).integers(0, 256, SIZE, np.uint8)


def opened(path, entries=100, lifetime_s=None, checksum=CHECKSUM):
    folder = Folder(str(path), entries and entries * COST, lifetime_s, checksum)
    assert folder.index
    return folder


def write(folder, numbers, tenant=""):
    pages, memory = [*map(page, numbers)], np.array([*map(content, numbers)])
    return folder.write(pages, [tenant] * len(pages), memory)


def listed(path):
    """As a new process finds them. Each has the right bytes, and no other file is there."""
    folder, row = opened(path), np.empty(SIZE, np.uint8)
    folder.tidy()
    numbers = sorted(int.from_bytes(key) for (key, _), _ in folder.index.changes()[1])
    for number in numbers:
        folder.read(page(number), row)
        assert (row == content(number)).all()
    assert len(page_files(path)) == len(numbers) and folder.index.cost() == COST * len(numbers)
    return numbers


def page_files(path):
    return list(Path(path).glob("v1/pages/*/*"))


def test_an_entry_is_as_the_manual_says_and_all_is_private(tmp_path):
    before = os.umask(0)
    try:
        write(folder := opened(tmp_path / "kv"), [7])
    finally:
        os.umask(before)
    name = hashlib.sha256(CHECKSUM.space + bytes(4) + page(7)[0]).digest()[:16]
    data = (folder.root / "pages" / name.hex()[:2] / name.hex()[2:]).read_bytes()
    assert struct.unpack("<6sHQd", data[:24]) == (b"PFXKV\0", 1, SIZE, pytest.approx(time.time()))
    assert data[40:] == content(7).tobytes()
    assert data[24:40] == xxhash.xxh3_128_digest(name + data[:24] + data[40:])
    assert {stat.S_IMODE(each.stat().st_mode) for each in tmp_path.rglob("*")} == {0o600, 0o700}


def test_another_version_is_a_miss(tmp_path):
    folder = opened(tmp_path)
    with mock.patch.object(files, "VERSION", 2):
        write(folder, [1])
    with pytest.raises(OSError, match="another format"):
        folder.read(page(1), np.empty(SIZE, np.uint8))


def test_sharers_keep_one_limit_and_tails_go_before_heads(tmp_path):
    first, second = opened(tmp_path, 10), opened(tmp_path, 10)
    write(first, range(6)), write(second, range(10, 14))
    assert write(second, range(3)) == 0
    second.index.touch([page(10), page(11), page(12), page(13)], time.time())
    write(second, range(20, 24))
    assert listed(tmp_path) == [0, 1, *range(10, 14), *range(20, 24)]
    assert write(first, range(30, 50)) == 10 and listed(tmp_path) == [*range(30, 40)]
    opened(tmp_path, 4).tidy()
    assert listed(tmp_path) == [*range(30, 34)]


@pytest.fixture
def small_default(monkeypatch):
    monkeypatch.setattr("prefixserve.workers.cache.tiers.disk.folder.DEFAULT_LIMIT", 4 * COST)


def as_before_0_3(path):
    """Those releases wrote the same files and tables, but for these two."""
    with closing(sqlite3.connect(path / "v1/index.sqlite")) as database:
        database.executescript("DROP TABLE spaces; DROP TABLE settings")


def test_a_process_that_asks_for_no_size_keeps_the_folders_own(tmp_path, small_default):
    write(opened(tmp_path / "new", None), range(9))
    assert listed(tmp_path / "new") == [*range(4)]

    write(opened(tmp_path, 20), range(10))
    (guest := opened(tmp_path, None)).tidy()
    assert write(guest, range(10, 20)) == 10 and len(page_files(tmp_path)) == 20
    assert write(guest, range(20, 25)) == 5 and len(page_files(tmp_path)) == 20
    opened(tmp_path, 8).tidy()
    assert write(guest, range(30, 35)) == 5 and len(page_files(tmp_path)) == 8


def test_an_earlier_releases_folder_keeps_its_size_and_its_entries_go_first(
    tmp_path, small_default
):
    old = opened(
        tmp_path, 10, checksum=PageChecksum(replace(IDENTITY, kernel_version="old"), [SIZE])
    )
    with mock.patch.object(time, "time", return_value=time.time() + 600):  # they look the newest
        write(old, range(50, 60), "another tenant")
    old.close()
    as_before_0_3(tmp_path)
    (guest := opened(tmp_path, None)).tidy()
    assert len(page_files(tmp_path)) == 10
    for number in range(10):
        write(guest, [number])
    assert listed(tmp_path) == [*range(10)]


@pytest.mark.parametrize("entries", [4, None])
def test_obsolete_entries_never_keep_a_folder_over_its_size(tmp_path, entries):
    """An earlier release, which ignores the saved size, overfills the folder while it is open."""
    write(opened(tmp_path, 4), range(3))
    folder = opened(tmp_path, entries)
    old_checksum = PageChecksum(replace(IDENTITY, kernel_version="old"), [SIZE])
    write(opened(tmp_path, 20, checksum=old_checksum), range(50, 60))
    with closing(sqlite3.connect(tmp_path / "v1/index.sqlite")) as database, database:
        database.execute("DELETE FROM spaces WHERE space = ?", [old_checksum.space])
        database.execute("UPDATE settings SET value = ?", [4 * COST])
    folder.tidy()
    assert len(page_files(tmp_path)) == 4
    assert write(folder, [3]) == 1
    assert listed(tmp_path) == [0, 1, 2, 3]


def test_a_flood_evicts_its_own_tenant_first_and_a_clearing_spares_others(tmp_path):
    folder, now = opened(tmp_path, 20), time.time()
    for number in range(50):
        with mock.patch.object(time, "time", return_value=now + number):
            write(folder, [number], "quiet" if number < 2 else "loud")
    assert listed(tmp_path)[:3] == [0, 1, 32]
    folder.index.clear("loud")
    assert listed(tmp_path) == [0, 1]


def test_an_entry_expires_however_often_it_is_used(tmp_path):
    write(folder := opened(tmp_path, lifetime_s=60), [1])
    with mock.patch.object(time, "time", return_value=time.time() + 61):
        write(folder, [2])
        folder.index.touch([page(1)], time.time())
        with pytest.raises(OSError, match="expired"):
            folder.read(page(1), np.empty(SIZE, np.uint8))
        folder.tidy()
    assert listed(tmp_path) == [2]


def test_a_sharer_hears_of_changes_even_after_missing_many(tmp_path):
    with mock.patch.object(index, "_SCHEMA", index._SCHEMA.replace("16384", "4")):
        writer, reader = opened(tmp_path, 8), opened(tmp_path, 8)
    assert reader.index.changes() == (True, [])
    write(writer, [1]), writer.index.clear(None)
    assert reader.index.changes() == (False, [(page(1), True), (page(1), False)])
    write(writer, range(6))
    afresh, changes = reader.index.changes()
    assert afresh and sorted(changes) == [(page(number), True) for number in range(6)]


@pytest.mark.parametrize("accident", ["garbled index", "removed index", "removed folder"])
def test_a_folder_without_its_index_starts_empty(tmp_path, accident):
    write(folder := opened(tmp_path), range(3))
    if accident == "garbled index":
        folder.index.close()
        (folder.root / "index.sqlite").write_bytes(b"garbage" * 999)
        folder = opened(tmp_path)
    elif accident == "removed index":
        (folder.root / "index.sqlite").unlink()
    else:
        shutil.rmtree(tmp_path)
    folder.tidy()
    write(folder, [5])
    assert listed(tmp_path) == [5]


DYING_WRITER = """
import itertools, os, signal, sys
import numpy as np
from prefixserve.workers.common.protocol.hashing import CacheIdentity, WorkerIdentity
from prefixserve.workers.cache.tiers.disk.folder import Folder
from prefixserve.workers.cache.tiers.checksum import PageChecksum

def dying(call):
    def before_and_after(*arguments, **options):
        next(moments) == fatal and os.kill(os.getpid(), signal.SIGKILL)
        result = call(*arguments, **options)
        next(moments) == fatal and os.kill(os.getpid(), signal.SIGKILL)
        return result
    return before_and_after

for fatal in range(12):
    if not os.fork():
        checksum = PageChecksum({identity}, [{size}])
        folder = Folder(f"{{sys.argv[1]}}/{{fatal}}", {limit}, None, checksum)
        rows = [np.random.default_rng(n).integers(0, 256, {size}, np.uint8) for n in (8, 9)]
        moments = itertools.count()
        os.writev, os.rename, os.unlink = map(dying, (os.writev, os.rename, os.unlink))
        folder.write([(n.to_bytes(16), 0) for n in (8, 9)], ["", ""], np.array(rows))
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def test_a_writer_killed_at_any_moment_leaves_no_wrong_byte_and_no_stray_file(tmp_path):
    for moment in range(12):
        write(folder := opened(tmp_path / str(moment), 4), range(4))
        folder.index.close()
    script = DYING_WRITER.format(limit=4 * COST, identity=IDENTITY, size=SIZE)
    ends = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).split()
    assert ends == [str(-signal.SIGKILL)] * 12
    for path in tmp_path.iterdir():
        assert len(page_files(path)) <= 4
        folder = opened(path, 4)
        folder.tidy()
        write(folder, [8, 9])
        assert listed(path) == [0, 1, 8, 9]

"""A bounded, private folder in which a start leaves its work for the next one.

An entry is one file: its contents, and then a checksum that also covers its key. It is written once
and renamed into place, and readers map it. Whatever goes wrong here is a miss.
"""

import fcntl
import logging
import math
import mmap
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self

from xxhash import xxh3_128_digest

from ...configs.keys import ConfigError
from ...kernels.cpu.build import cache_home

logger = logging.getLogger(__name__)

FOLDER_VARIABLE = "PREFIXSERVE_START_CACHE"
SIZE_VARIABLE = "PREFIXSERVE_START_CACHE_GB"
FORMAT = 1  # part of the folder's name, so that no release reads the entries of another format

_DEFAULT_GB = 20
_FREE_SHARE = 0.1  # the part of the disk that the cache leaves free
# Entries are hashed and written in whole chunks. Linux puts aligned writes this big on huge pages.
_CHUNK_BYTES = 4 << 20
_CHECKSUM_BYTES = 16
_THREADS = 8


@dataclass(frozen=True)
class StartCache:
    """The entries that this user's processes share. Keys are hexadecimal digests."""

    folder: Path
    max_bytes: int

    @classmethod
    def open(cls) -> Self | None:
        """Return the cache that the environment names, or None if it is off or unusable."""
        max_bytes = _max_bytes()
        if not max_bytes:
            return None
        try:
            parent = Path(os.environ.get(FOLDER_VARIABLE) or cache_home()).expanduser()
            folder = parent / f"starts-v{FORMAT}"
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            _check_private(folder, folder.stat())
        except (OSError, RuntimeError) as error:  # RuntimeError is for a user without a home
            logger.warning("Starting without the start cache: %s", error)
            return None
        return cls(folder, max_bytes)

    def read(self, key: str) -> memoryview | None:
        """Map an entry and check every byte. It is not evicted while a view of it is alive."""
        path = self.folder / key
        try:
            with path.open("rb") as file:
                _check_private(path, os.fstat(file.fileno()))
                fcntl.flock(file, fcntl.LOCK_SH)  # The mapping keeps the file open, and so locked.
                pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:  # ValueError is for an empty file
            logger.warning("Cannot read %s from the start cache: %s", path, error)
            return None
        with suppress(AttributeError, OSError):  # not every system has transparent huge pages
            pages.madvise(mmap.MADV_HUGEPAGE)
        contents = memoryview(pages)[:-_CHECKSUM_BYTES]
        chunks = [contents[at : at + _CHUNK_BYTES] for at in range(0, len(contents), _CHUNK_BYTES)]
        with ThreadPoolExecutor(_THREADS, "checksum") as threads:
            checksum = _checksum(key, threads.map(xxh3_128_digest, chunks))
        if checksum != pages[-_CHECKSUM_BYTES:]:
            logger.warning("%s is damaged, so it is made again.", path)
            return None
        with suppress(OSError):
            os.utime(path)  # Eviction goes by this time.
        return contents

    def write(self, key: str, pieces: Sequence[memoryview]) -> bool:
        """Store these bytes as one entry, and return whether that worked."""
        size = sum(map(len, pieces)) + _CHECKSUM_BYTES
        try:
            with self._reserved(size) as file:
                digests = []
                for chunk in _chunks(pieces):
                    digests.append(xxh3_128_digest(chunk))
                    file.write(chunk)
                file.write(_checksum(key, digests))
                file.flush()
                os.replace(file.name, self.folder / key)
        except OSError as error:
            logger.warning("Cannot write to the start cache in %s: %s", self.folder, error)
            return False
        return True

    @contextmanager
    def making(self, key: str) -> Iterator[None]:
        """Wait for any other process that is making this entry, and make later ones wait."""
        with ExitStack() as held:
            with suppress(OSError):  # Without the lock, each process makes the entry for itself.
                held.enter_context(self._lock(key[:2]))  # so that there are at most 256 lock files
            yield

    @contextmanager
    def _lock(self, name: str) -> Iterator[None]:
        with (self.folder / f"{name}.lock").open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    @contextmanager
    def _reserved(self, size: int) -> Iterator[IO[bytes]]:
        """Make room, and yield a file of that size, which is deleted unless it gets renamed."""
        with ExitStack() as cleanup:
            with self._lock("folder"):
                self._make_room(size)
                file = cleanup.enter_context(
                    tempfile.NamedTemporaryFile(dir=self.folder, suffix=".partial", delete=False)
                )
                cleanup.callback(Path(file.name).unlink, missing_ok=True)
                fcntl.flock(file, fcntl.LOCK_SH)
                file.truncate(size)
            yield file

    def _make_room(self, size: int) -> None:
        """Evict the least recently used files that are not in use, if that makes `size` fit."""
        files = {}
        for path in self.folder.iterdir():
            with suppress(FileNotFoundError):  # A writer has just renamed it.
                files[path] = path.stat()
        disk = shutil.disk_usage(self.folder)
        used = sum(status.st_size for status in files.values())
        missing = size - min(self.max_bytes - used, disk.free - int(_FREE_SHARE * disk.total))
        evicted = []
        for path in sorted(files, key=lambda path: files[path].st_mtime_ns):
            if missing > 0 and path.suffix != ".lock" and not _in_use(path):
                evicted.append(path)
                missing -= files[path].st_size
        if missing > 0:
            raise OSError(
                f"{size / 2**30:.3g} GiB do not fit in {SIZE_VARIABLE}, which is "
                f"{self.max_bytes / 2**30:.3g}, or would leave under {_FREE_SHARE:.0%} of the disk"
            )
        for path in evicted:
            path.unlink(missing_ok=True)


def _max_bytes() -> int:
    given = os.environ.get(SIZE_VARIABLE) or _DEFAULT_GB
    with suppress(ValueError):
        if 0 <= float(given) < math.inf:
            return int(float(given) * 2**30)
    raise ConfigError(f"{SIZE_VARIABLE} is {given!r}; give a number of GiB, or 0 for no cache")


def _check_private(path: Path, status: os.stat_result) -> None:
    """Refuse what another user could read or write. Entries hold weights, and addresses of code."""
    if status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise PermissionError(f"{path} must belong to this user, and be closed to all others")


def _in_use(path: Path) -> bool:
    try:
        with path.open("r+b") as file:  # NFS gives this lock only to a writer
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return True
    return False


def _checksum(key: str, chunk_digests: Iterable[bytes]) -> bytes:
    return xxh3_128_digest(key.encode() + b"".join(chunk_digests))


def _chunks(pieces: Iterable[memoryview]) -> Iterator[memoryview]:
    """Yield the same bytes in whole chunks, and then the rest. Each overwrites the one before."""
    chunk = memoryview(bytearray(_CHUNK_BYTES))
    filled = 0
    for piece in pieces:
        while taken := min(len(piece), _CHUNK_BYTES - filled):
            chunk[filled : filled + taken] = piece[:taken]
            piece = piece[taken:]
            filled = (filled + taken) % _CHUNK_BYTES
            if not filled:
                yield chunk
    if filled:
        yield chunk[:filled]

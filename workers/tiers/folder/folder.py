"""A folder of entries, kept within its size. Every call waits for the disk."""

import fcntl
import logging
import os
import shutil
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from ...cache.pool import Page
from ..seal import Seal
from .files import PRIVATE_FOLDER, VERSION, Files, cost_of, open_private
from .index import Index

logger = logging.getLogger(__name__)

_INDEX = "index.sqlite"


def make_private(path: str) -> Path:
    """Create this format's folder inside `path`, or raise `OSError` with the reason."""
    root = Path(path).absolute() / f"v{VERSION}"
    root.parent.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
    root.mkdir(PRIVATE_FOLDER, exist_ok=True)
    if root.is_symlink() or root.stat().st_uid != os.geteuid():
        raise PermissionError(f"{root} is a link, or belongs to another user")
    root.chmod(PRIVATE_FOLDER)
    return root


def is_damage(error: Exception) -> bool:
    """A locked or full database raises a subclass."""
    return type(error) is sqlite3.DatabaseError


class Folder:
    """Any thread may `read`. The rest is for one at a time."""

    def __init__(self, path: str, limit: int, lifetime_s: float | None, seal: Seal) -> None:
        self.root, self.limit = make_private(path), limit
        self.files = Files(self.root / "pages", seal)
        self._space, self._lifetime_s = seal.space, lifetime_s or float("inf")
        self._open()

    def read(self, page: Page, row: np.ndarray) -> None:
        self.files.read(page, row, time.time() - self._lifetime_s)

    def write(self, pages: Sequence[Page], tenants: Sequence[str], memory: np.ndarray) -> int:
        """Return how many it wrote. Those before a failure are kept."""
        rows, now_s, written = dict(zip(pages, memory, strict=True)), time.time(), 0
        with self._lock("writers", fcntl.LOCK_SH):
            new = self.index.reserve(pages, tenants, cost_of(memory.shape[1]), self.limit, now_s)
            try:
                for page in new:
                    self.files.write(page, rows[page], now_s)
                    written += 1
            finally:
                if new[written:]:
                    self.index.remove(new[written:], whole=False)
                self.index.publish(new[:written])
        return written

    def tidy(self) -> None:
        """Remove what has expired, what is too much, and what killed writers have left."""
        if self.damaged or self._inode != self._current_inode():  # it was removed or replaced
            self.index.close()
            make_private(str(self.root.parent))
            self._open(self._inode if self.damaged else None)
        self.index.expire(time.time() - self._lifetime_s)
        if self.index.has_unfinished():
            with suppress(BlockingIOError), self._lock("writers", fcntl.LOCK_EX | fcntl.LOCK_NB):
                self.index.remove_unfinished()
        self.index.shrink(self.limit, time.time())

    def _open(self, damaged_inode: int | None = None) -> None:
        self.damaged = False  # whoever sees that the index is, sets this
        self._inode: int | None = -1  # so that `tidy` tries again if this fails
        with self._lock("opening", fcntl.LOCK_EX):
            if self._current_inode() in (None, damaged_inode):
                self._start_afresh()
            try:
                self.index = Index(self.root / _INDEX, self._space, self.files.remove)
            except sqlite3.Error as error:
                if not is_damage(error):
                    raise
                logger.warning("The disk tier's index is damaged (%s), and starts empty", error)
                self._start_afresh()
                self.index = Index(self.root / _INDEX, self._space, self.files.remove)
            self._inode = self._current_inode()

    def _start_afresh(self) -> None:
        """Files that no index lists would never be evicted."""
        for ending in ("", "-wal", "-shm"):
            (self.root / f"{_INDEX}{ending}").unlink(missing_ok=True)
        shutil.rmtree(self.root / "pages", ignore_errors=True)
        (self.root / "pages").mkdir(PRIVATE_FOLDER, exist_ok=True)
        os.close(open_private(self.root / _INDEX, os.O_RDWR))  # SQLite's files take its mode

    def _current_inode(self) -> int | None:
        try:
            return (self.root / _INDEX).stat().st_ino
        except FileNotFoundError:
            return None

    @contextmanager
    def _lock(self, name: str, operation: int) -> Iterator[None]:
        file = open_private(self.root / f"{name}.lock", os.O_RDWR)
        try:
            fcntl.flock(file, operation)
            yield
        finally:
            os.close(file)

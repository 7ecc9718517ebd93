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

from ...pool import Page
from ..checksum import PageChecksum
from .files import PRIVATE_FOLDER, VERSION, Files, cost_of, open_private
from .index import Index

logger = logging.getLogger(__name__)

DEFAULT_LIMIT = 16 << 30  # of a folder that nobody has given a size
_INDEX = "index.sqlite"


def make_private(root: Path) -> None:
    """Create the folder, or raise `OSError` with the reason."""
    root.parent.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
    root.mkdir(PRIVATE_FOLDER, exist_ok=True)
    if root.is_symlink() or root.stat().st_uid != os.geteuid():
        raise PermissionError(f"{root} is a link, or belongs to another user")
    root.chmod(PRIVATE_FOLDER)


def is_damage(error: Exception) -> bool:
    """A locked or full database raises a subclass."""
    return type(error) is sqlite3.DatabaseError


class Folder:
    """Any thread may `read`. The rest is for one at a time.

    It opens at its first use, and after a failure to open, at the next.
    """

    def __init__(
        self, path: str, limit: int | None, lifetime_s: float | None, checksum: PageChecksum
    ) -> None:
        """Without a `limit`, it follows the size that the folder was last given."""
        self.root = Path(path).absolute() / f"v{VERSION}"
        self.limit = limit or DEFAULT_LIMIT
        self.damaged = False  # whoever sees that the index is, sets this
        self.files = Files(self.root / "pages", checksum)
        self._space, self._lifetime_s = checksum.space, lifetime_s or float("inf")
        self._own_limit = limit
        self._index: Index | None = None
        self._inode: int | None = None  # of the index that was opened last

    @property
    def index(self) -> Index:
        self._index = self._index or self._open()
        return self._index

    @property
    def evictions(self) -> int:
        """Any thread may ask."""
        return index.evictions if (index := self._index) else 0

    def close(self) -> None:
        index, self._index = self._index, None
        if index:
            index.close()

    def read(self, page: Page, row: np.ndarray) -> None:
        self.files.read(page, row, time.time() - self._lifetime_s)

    def write(self, pages: Sequence[Page], tenants: Sequence[str], memory: np.ndarray) -> int:
        """Return how many it wrote. Those before a failure are kept."""
        rows, now_s, written = dict(zip(pages, memory, strict=True)), time.time(), 0
        self._update_limit()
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
            self.close()
        self.index.expire(time.time() - self._lifetime_s)
        if self.index.has_unfinished():
            with suppress(BlockingIOError), self._lock("writers", fcntl.LOCK_EX | fcntl.LOCK_NB):
                self.index.remove_unfinished()
        self._update_limit()
        if self._own_limit:
            self.index.shrink(self._own_limit, time.time())

    def _update_limit(self) -> None:
        """A process that asked for no size never takes the folder to be smaller than it is.

        Releases before 0.3.0 saved no size, so their folders keep the most that they have held.
        """
        saved, held = self.index.saved_limit(), self.index.cost()
        self.limit = self._own_limit or max(saved or self.limit, held)

    def _open(self) -> Index:
        make_private(self.root)
        with self._lock("opening", fcntl.LOCK_EX):
            inode = self._current_inode()
            if inode is None or (self.damaged and inode == self._inode):
                self._start_afresh()
            self.damaged = False
            try:
                index = Index(self.root / _INDEX, self._space, self.files.remove)
            except sqlite3.Error as error:
                if not is_damage(error):
                    raise
                logger.warning("The disk tier's index is damaged (%s), and starts empty", error)
                self._start_afresh()
                index = Index(self.root / _INDEX, self._space, self.files.remove)
            self._inode = self._current_inode()
        if self._own_limit:
            index.save_limit(self._own_limit)
        return index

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
        except (FileNotFoundError, NotADirectoryError):
            return None

    @contextmanager
    def _lock(self, name: str, operation: int) -> Iterator[None]:
        file = open_private(self.root / f"{name}.lock", os.O_RDWR)
        try:
            fcntl.flock(file, operation)
            yield
        finally:
            os.close(file)

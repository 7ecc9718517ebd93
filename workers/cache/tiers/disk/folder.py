"""The disk tier's folder, which processes share and keep within its size. Every call blocks."""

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
    """Return whether an error means a corrupt index. A locked or full one raises a subclass."""
    return type(error) is sqlite3.DatabaseError


class Folder:
    """One process's view of the folder: its page files and their index.

    Any thread may `read`, but only one at a time may call the other methods. The index is opened
    at its first use. If that fails, the next use tries again.
    """

    def __init__(
        self, path: str, limit: int | None, lifetime_s: float | None, checksum: PageChecksum
    ) -> None:
        """`limit` is in bytes. Without one, the folder keeps the size that it was last given."""
        self.root = Path(path).absolute() / f"v{VERSION}"
        self.limit = limit or DEFAULT_LIMIT
        # A caller that finds the index corrupt sets this, and `tidy` then empties the folder.
        self.damaged = False
        self.files = Files(self.root / "pages", checksum)
        self._space = checksum.space
        self._lifetime_s = lifetime_s or float("inf")
        self._requested_limit = limit
        self._index: Index | None = None
        self._inode: int | None = None  # of the index that was opened last

    @property
    def index(self) -> Index:
        self._index = self._index or self._open()
        return self._index

    @property
    def evictions(self) -> int:
        """How many entries this process has evicted. Any thread may read this."""
        return index.evictions if (index := self._index) else 0

    def close(self) -> None:
        index, self._index = self._index, None
        if index:
            index.close()

    def read(self, page: Page, row: np.ndarray) -> None:
        """Read a page into `row`, or raise `OSError`."""
        self.files.read(page, row, time.time() - self._lifetime_s)

    def write(self, pages: Sequence[Page], tenants: Sequence[str], memory: np.ndarray) -> int:
        """Write the pages that are new and fit, and return how many those were.

        If a write raises, the pages before it are kept.
        """
        rows = dict(zip(pages, memory, strict=True))
        now_s = time.time()
        written = 0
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
        """Remove expired entries, entries over the limit, and what killed writers have left."""
        # The inode differs if another process has removed or replaced the index.
        if self.damaged or self._inode != self._current_inode():
            self.close()
        self.index.expire(time.time() - self._lifetime_s)
        if self.index.has_unfinished():
            with suppress(BlockingIOError), self._lock("writers", fcntl.LOCK_EX | fcntl.LOCK_NB):
                self.index.remove_unfinished()
        self._update_limit()
        if self._requested_limit:
            self.index.shrink(self._requested_limit, time.time())

    def _update_limit(self) -> None:
        """Set `limit`. A process that asked for no size evicts no usable entry to meet one.

        Such a process does evict obsolete entries down to the saved size, or they could keep the
        folder over that size for good. Releases before 0.3.0 saved no size, so their folders keep
        the most that they have held.
        """
        if self._requested_limit:
            self.limit = self._requested_limit
            return
        if saved_limit := self.index.saved_limit():
            self.index.shrink_obsolete(saved_limit)
        self.limit = max(saved_limit or self.limit, self.index.cost())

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
        if self._requested_limit:
            index.save_limit(self._requested_limit)
        return index

    def _start_afresh(self) -> None:
        """Delete the index and all pages, since a file that no index lists is never evicted."""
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
        """Hold a lock among processes. The kernel releases it if this process is killed."""
        file = open_private(self.root / f"{name}.lock", os.O_RDWR)
        try:
            fcntl.flock(file, operation)
            yield
        finally:
            os.close(file)

"""Does the disk tier's work on background threads, so that the engine never waits for the disk."""

import atexit
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from threading import Event, Thread
from typing import Any

from .....configs.engine import EngineSettings
from ....common.protocol.events import TierStats
from ....common.protocol.hashing import WorkerIdentity
from ...cache import kind_of
from ...pool import Page
from ..checksum import PageChecksum
from ..copying import Copier, PageBatch, Read
from ..failures import FailureLog
from ..meter import Speed
from ..tier_set import TierSet
from .folder import Folder, is_damage
from .tier import DiskTier

TIDY_S = 0.2  # how often the folder is tidied, and other processes' changes are read
OPENING_S = 10.0  # how long a worker's start waits for the folder
_READERS = 4
# At most this many requests wait to have their pages marked as used. The oldest are dropped.
_MAX_TOUCHES = 256
_CLOSE_S = 2.0  # how long `close` waits for the writer thread

_Jobs = SimpleQueue[tuple[Future, Callable[[], Any]] | None]


def build_disk_tier(
    tier_set: TierSet, settings: EngineSettings, identity: WorkerIdentity | None
) -> DiskTier | None:
    """Return a tier in `kv_disk.path`, or None if there is no path or the model has no identity."""
    disk = settings.kv_disk
    if not disk.path or not identity:
        return None
    limit = math.ceil(disk.gb * 2**30) if disk.gb else None
    checksum = PageChecksum(identity, tier_set.copier.page_bytes)
    folder = Folder(disk.path, limit, disk.lifetime_s, checksum)
    return DiskTier(tier_set, FolderStore(folder, tier_set.copier, tier_set.wake))


class FolderStore:
    """The `DiskStore` of a real folder, with one thread that changes it and several that read.

    The threads are daemons, since an executor's would keep a process with a stalled disk alive.
    They call `wake` whenever there is something to poll for.
    """

    speed = Speed(0.002, 500e6)
    chunk_bytes = 4 << 20

    def __init__(self, folder: Folder, copier: Copier, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._folder = folder
        self._copier = copier
        self._held_bytes = 0
        self._stored_bytes = 0
        self._failures = 0
        self._tidied_s = -float("inf")
        self._log = FailureLog()
        self._tried_to_open = Event()
        self._listed: set[Page] = set()  # the pages in the index, as last read
        self._unreported: deque[list[tuple[Page, bool]]] = deque()
        self._touches: deque[Sequence[Page]] = deque(maxlen=_MAX_TOUCHES)
        self._reads: _Jobs = SimpleQueue()
        self._writes: _Jobs = SimpleQueue()
        self._writer = Thread(target=self._serve_writes, name="kv-writer", daemon=True)
        self._writer.start()
        for _ in range(_READERS):
            Thread(target=self._serve_reads, name="kv-reader", daemon=True).start()
        atexit.register(self.close)  # a script may exit without closing its `LLM`
        if not self._tried_to_open.wait(OPENING_S):
            self._warn(f"it has not opened within {OPENING_S:g} s")

    @property
    def stats(self) -> TierStats:
        return TierStats(
            bytes_held=self._held_bytes,
            bytes_total=self._folder.limit,
            stored_bytes=self._stored_bytes,
            evictions=self._folder.evictions,
            failures=self._failures,
        )

    def drain_changes(self) -> list[tuple[Page, bool]]:
        changes = []
        while self._unreported:
            changes += self._unreported.popleft()
        return changes

    def read(self, pages: Sequence[Page]) -> Future[PageBatch]:
        return self._post(self._reads, partial(self._read, pages))

    def write(self, pages: Sequence[Page], tenants: Sequence[str], read: Read) -> Future[None]:
        return self._post(self._writes, partial(self._write, pages, tenants, read))

    def touch(self, pages: Sequence[Page]) -> None:
        self._touches.append(pages)

    def clear(self, tenant: str | None) -> Future[None]:
        return self._post(self._writes, partial(self._clear, tenant))

    def close(self) -> None:
        atexit.unregister(self.close)
        self._writes.put(None)  # None stops the thread that takes it
        for _ in range(_READERS):
            self._reads.put(None)
        self._writer.join(_CLOSE_S)

    def _post(self, jobs: _Jobs, work: Callable[[], Any]) -> Future:
        future: Future = Future()
        jobs.put((future, work))
        return future

    def _run(self, future: Future, work: Callable[[], Any]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:
                self._note_failure(error)
                future.set_exception(error)
            self._wake()

    def _serve_reads(self) -> None:
        while job := self._reads.get():
            self._run(*job)
            del job  # or an idle thread would keep the last read's memory alive

    def _read(self, pages: Sequence[Page]) -> PageBatch:
        began_s = time.monotonic()
        memory = self._copier.allocate(kind_of(pages[0]), len(pages))
        for count, (page, row) in enumerate(zip(pages, memory, strict=True)):
            try:
                self._folder.read(page, row)
            except OSError as error:
                self._warn(error)
                self._post(self._writes, partial(self._remove, page))
                return PageBatch(memory, range(count), began_s, time.monotonic())
        return PageBatch(memory, range(len(pages)), began_s, time.monotonic())

    def _serve_writes(self) -> None:
        """Run the jobs that change the folder, and tidy it every `TIDY_S`."""
        self._tidy()
        self._tried_to_open.set()
        while True:
            with suppress(Empty):
                if not (job := self._writes.get(timeout=TIDY_S)):
                    break
                self._run(*job)
                del job
            if time.monotonic() - self._tidied_s >= TIDY_S:
                self._tidy()
        self._tidy()
        self._folder.close()

    def _write(self, pages: Sequence[Page], tenants: Sequence[str], read: Read) -> None:
        memory = read.result().memory
        self._stored_bytes += self._folder.write(pages, tenants, memory) * memory.shape[1]
        self._collect_changes()
        # After a failed read, the engine unlists a page that the index may still have. Writing it
        # then changes nothing in the index, so report it as stored here.
        self._unreported.append([(page, True) for page in pages if page in self._listed])

    def _remove(self, page: Page) -> None:
        self._folder.index.remove([page], whole=True)

    def _clear(self, tenant: str | None) -> None:
        if self._folder.root.exists():  # a folder that could never be made holds nothing
            self._folder.index.clear(tenant)
            self._collect_changes()

    def _tidy(self) -> None:
        self._tidied_s = time.monotonic()
        try:
            self._folder.tidy()
            while self._touches:
                self._folder.index.touch(self._touches.popleft(), time.time())
            self._collect_changes()
        except Exception as error:  # no failure may end the writer thread
            self._note_failure(error)

    def _collect_changes(self) -> None:
        """Read the index's changes, and queue them for `drain_changes`."""
        is_full_list, changes = self._folder.index.changes()
        if is_full_list:
            changes += [(page, False) for page in self._listed - {page for page, _ in changes}]
        for page, stored in changes:
            if stored:
                self._listed.add(page)
            else:
                self._listed.discard(page)
        self._held_bytes = self._folder.index.cost()
        if changes:
            self._unreported.append(changes)
            self._wake()

    def _note_failure(self, error: Exception) -> None:
        self._failures += 1
        self._folder.damaged |= is_damage(error)
        self._warn(error)

    def _warn(self, cause: Exception | str) -> None:
        self._log.report(f"The disk tier in {self._folder.root.parent} is failing", cause)

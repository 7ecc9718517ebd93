"""The real tiers for a fake engine, over copies, a disk and a peer that are late or fail."""

from collections import Counter, deque
from concurrent.futures import Future
from itertools import count, takewhile

import numpy as np

from prefixserve.workers.cache.tiers.copying import PageBatch
from prefixserve.workers.cache.tiers.disk.tier import DiskTier
from prefixserve.workers.cache.tiers.host import HostTier
from prefixserve.workers.cache.tiers.meter import Speed
from prefixserve.workers.cache.tiers.peer import PeerTier
from prefixserve.workers.cache.tiers.tiers import Tiers
from prefixserve.workers.common.protocol.events import PEER, Rates, TierStats

PAGE_BYTES = 8
FAST = Speed(0.0, 1e9)


class _Copy:
    def __init__(self, copier, move, saves, held):
        runner = copier.runner
        self.copier, self.move, self.saves, self.held = copier, move, saves, held
        self.after = len(runner.steps) + len(runner.queue)  # steps

    def done(self):
        if self.move and len(self.copier.runner.steps) >= self.after and self.copier.is_prompt():
            self.wait()
        return not self.move

    def wait(self):
        """After the steps and saves before it, and a load after the loads before it."""
        runner = self.copier.runner
        while self.move and len(runner.steps) < self.after:
            step = runner.queue.popleft()
            step.result = runner._run_decodes(step.step, step.constraints)
        if self.move:
            for copy in [*takewhile(lambda each: each is not self, self.copier.pending), self]:
                if copy.saves or not self.saves:
                    copy.move()
                    copy.move = None
                    self.copier.pending.remove(copy)
        return 0.0


class FakeCopier:
    """A row names what a page held. Each copy happens as late as a GPU's might.

    Copiers can read each other's rows if they share one list of `contents`.
    """

    def __init__(self, runner, rng, contents=None):
        self.runner, self.pending = runner, deque()
        self._contents = [] if contents is None else contents
        self.page_bytes = (PAGE_BYTES,) * (2 if runner.capacity.states else 1)
        self.is_prompt = lambda: not runner.asynchronous or rng.random() < 0.5
        run = runner._run_decodes

        def run_after_saves(*arguments):
            for copy in list(self.pending):
                if copy.saves and not copy.held and copy.after <= len(runner.steps):
                    copy.wait()
            return run(*arguments)

        runner._run_decodes = run_after_saves

    def allocate(self, kind, pages):
        return np.full((pages, PAGE_BYTES), 255, np.uint8)

    def save(self, kind, blocks, memory, rows, held):
        def move():
            for block, row in zip(blocks, rows, strict=True):
                memory[row].view(np.uint64)[:] = len(self._contents)
                self._contents.append(self._pool(kind)[block][:])

        return self._queue(move, True, held)

    def load(self, kind, blocks, memory, rows):
        def move():
            for block, row in zip(blocks, rows, strict=True):
                self._pool(kind)[block] = self._contents[memory[row].view(np.uint64)[0]][:]

        return self._queue(move, False, True)

    def _pool(self, kind):
        return self.runner.slots if kind else self.runner.pages

    def _queue(self, *arguments):
        self.pending.append(_Copy(self, *arguments))
        return self.pending[-1]


class _Late:
    def __init__(self, rng, finish, stalls=False):
        self._rng, self._finish, self._stalls, self._done = rng, finish, stalls, False

    def done(self):
        if not (self._done or self._stalls) and self._rng.random() < 0.6:
            self._done, self._result = True, self._finish()
        return self._done

    def result(self):
        if isinstance(self._result, Exception):
            raise self._result
        return self._result

    def cancel(self):
        pass


class FakeStore:
    """`archive` has all that was ever written, and stands for a peer."""

    speed, chunk_bytes, stats = FAST, 2 * PAGE_BYTES, TierStats()

    def __init__(self, rng, pages, failure_rate=0.1):
        self.rows, self.archive, self._changes = {}, {}, []
        self._rng, self._pages, self.failure_rate = rng, pages, failure_rate

    def inherit(self, earlier):
        self.rows = dict(earlier.rows)
        self._changes = [(page, True) for page in self.rows]

    def drain_changes(self):
        changes, self._changes = self._changes, []
        return changes

    def read(self, pages, rows=None):
        rng, rows = self._rng, self.rows if rows is None else rows
        fault = rng.random() < self.failure_rate and rng.choice(["cut", "error", "stall"])

        def finish():
            found = list(takewhile(rows.__contains__, pages))
            del found[rng.randrange(len(pages)) if fault else len(pages) :]
            batch = PageBatch(np.array([rows[page] for page in found]), range(len(found)))
            return OSError("planted") if fault == "error" else batch

        return _Late(rng, finish, stalls=fault == "stall")

    def write(self, pages, tenants, read):
        def finish():
            self.archive.update(new := dict(zip(pages, read.result().memory, strict=True)))
            self.rows.update(new)
            self._changes += [(page, True) for page in pages]
            self._drop(list(self.rows)[: -self._pages])

        return _Late(self._rng, finish)

    def touch(self, pages):
        self.rows.update({page: self.rows.pop(page) for page in pages[::-1] if page in self.rows})

    def clear(self, tenant):
        self._drop(list(self.rows))
        cleared = Future()
        cleared.set_result(None)
        return cleared

    def close(self):
        pass

    def _drop(self, pages):
        for page in pages:
            del self.rows[page]
            self._changes.append((page, False))


def make_fake_tiers(cache, copier, rates, host_pages, store, clock):
    """Return the real tiers over a fake copier, with a host tier and a disk tier if asked for."""
    tiers = Tiers(cache, copier, rates, clock)
    if host_pages:
        tiers.add(HostTier(tiers.tier_set, host_pages * PAGE_BYTES))
    if store:
        tiers.add(DiskTier(tiers.tier_set, store))
    return tiers


def add_fake_tiers(engine, rng, host_pages=0, store=None):
    """Give an engine tiers whose clock moves whenever it is read, and whose loads always pay."""
    ticks = count()
    tiers = engine.scheduler.tiers = make_fake_tiers(
        engine.scheduler.cache,
        FakeCopier(engine.runner, rng),
        lambda: Rates(1.0, 1e3, 0.0, 0.0),
        host_pages,
        store,
        lambda: next(ticks) / 100,
    )
    tiers.wait = lambda: None
    if store:

        def read(peer, pages):
            return store.read(pages, store.archive)

        tiers.add(PeerTier(tiers.tier_set, tiers.loader, read, FAST, 3 * PAGE_BYTES))
    return tiers


def held_by_tiers(tiers, kind):
    """Count the references that transfers and leases have to each block, or each state slot."""
    transfers = list(tiers.loader.transfers)
    peer_tier = tiers.tier_set.tiers.get(PEER)
    holders = transfers + list(peer_tier.leases if peer_tier else ())
    held = [(page, block) for holder in holders for page, block in holder.pins.blocks.items()]
    for chunk, _ in [copy for transfer in transfers for copy in transfer._copies]:
        held += zip(chunk.pages, chunk.blocks, strict=True)
    return Counter(block for (_, group), block in held if (group < 0) == kind)


def assert_tiers_hold_nothing(tiers):
    """Once the pending copies have ended, no request is known and no host slot is referenced."""
    assert not tiers.loader.requests
    for copy in list(tiers.tier_set.copier.pending):
        copy.wait()
    if host := tiers.tier_set.tiers.get("host"):
        host.poll()
        assert not any(pool.used for pool in host.pools), "host pages are held"


def block_maps(tiers):
    """Return what the device and each of the worker's own tiers hold, by tier name."""
    return tiers.tier_set.block_maps

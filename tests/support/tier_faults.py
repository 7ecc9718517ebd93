"""Plants one fault at a time under two real workers, and checks each answer and each block."""

import errno
import os
import shutil
import threading
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

from prefixserve.workers.cache.tiers import loader
from prefixserve.workers.common.protocol.peers import Fetch
from support.engines import make_request
from support.tiered import FaultyLink, Worker, tiered_engine

BLOCKS = 3


def flip(path, rng, other):
    data = bytearray(Path(path).read_bytes())
    data[rng.randrange(rng.choice([40, len(data)]))] ^= 1 << rng.randrange(8)
    Path(path).write_bytes(data)


DAMAGE = {
    "a flipped bit": flip,
    "a cut file": lambda path, rng, other: os.truncate(path, rng.randrange(os.path.getsize(path))),
    "a lost file": lambda path, rng, other: os.unlink(path),
    "another block's file": lambda path, rng, other: shutil.copyfile(other, path),
}
ON_THE_LINK = {
    "a flipped bit in transit": "flip",
    "a killed peer": "kill",
    "a stalled peer": "stall",
}
FAULTS = [*DAMAGE, *ON_THE_LINK, "a stalled read", "a stalled write", "a full disk"]


@contextmanager
def stalling(name):
    real, over, hit = getattr(os, name), threading.Event(), threading.Event()

    def stalled(*arguments):
        hit.set()
        over.wait()
        return real(*arguments)

    with mock.patch.object(os, name, stalled):
        try:
            yield
            assert hit.wait(20)
        finally:
            over.set()


def full_disk(rng):
    def write(file, parts):
        if rng.random() < 0.5:
            return os.write(file, parts[0])
        raise OSError(errno.ENOSPC, "No space left on device")

    return mock.patch.object(os, "writev", write)


class FaultRun:
    def __init__(self, worker, link, request, expected, rng):
        self.worker, self.link, self.rng = worker, link, rng
        self.request, self.expected = request, expected

    async def ask(self, **fields):
        """Return how many blocks it reused."""
        output = await self.worker.run(replace(self.request, **fields))
        assert output.deltas == self.expected
        return output.prefill.cached_tokens // 16

    async def suffer(self, fault):
        """Afterwards the disk has the whole prompt again."""
        worker, rng, at = self.worker, self.rng, self.rng.randrange(BLOCKS)
        fetch, before = Fetch(self.link.peer, BLOCKS), self._failures()
        await worker.forget()
        if fault in DAMAGE:
            files = worker.files(self.request)
            DAMAGE[fault](files[at], rng, files[at - 1])
            assert await self.ask() == at
        elif fault == "a stalled read":
            with stalling("preadv"), mock.patch.object(loader, "PATIENCE_S", (0.05, 0.05)):
                assert await self.ask() == 0
        elif fault in ON_THE_LINK:
            await worker.reset()
            size = 16 + worker.tiers.tier_set.copier.page_bytes[0]
            self.link.fault, self.link.at = ON_THE_LINK[fault], 32 + at * size + rng.randrange(size)
            patience = (0.1, 0.1) if fault == "a stalled peer" else loader.PATIENCE_S
            with mock.patch.object(loader, "PATIENCE_S", patience):
                reused = await self.ask(fetch=fetch)
            assert reused == at if self.link.fault == "flip" else reused <= at
            self.link.fault = None
        elif fault == "a stalled write":
            await worker.reset()
            with stalling("writev"):
                assert await self.ask(fetch=fetch) == BLOCKS
            before -= 1  # it only waits
        else:
            await worker.reset()
            with full_disk(rng):
                assert await self.ask(fetch=fetch) == BLOCKS
                await worker.settle()
            assert not any(map(os.path.exists, worker.files(self.request)))
            assert await self.ask() == BLOCKS
        await worker.forget()
        assert self._failures() > before
        assert await self.ask() == BLOCKS

    def _failures(self):
        return sum(stats.failures for stats in self.worker.tiers.stats.values())


async def inject(model, folder, faults, rng, **settings):
    """Return how many of each there were. A wrong answer, a failure or a leak raises."""
    request = make_request(rng.choices(range(3, 200), k=16 * BLOCKS + 1), 1, 1.0, logprobs=5)
    survived = Counter()
    tiers = {"kv_host_gb": 0.01, "kv_disk": {"path": str(folder)}}
    with mock.patch.multiple(loader, REST_S=0, PATIENCE_S=(60, 60)):
        async with (
            Worker(tiered_engine(model, **settings)) as source,
            Worker(tiered_engine(model, **settings | tiers)) as worker,
            FaultyLink(source.peer) as link,
        ):
            fault_run = FaultRun(worker, link, request, (await source.run(request)).deltas, rng)
            assert await fault_run.ask() == 0
            for fault in faults:
                await fault_run.suffer(fault)
                survived[fault] += 1
            await source.settle()
            await worker.settle()
    assert not list(Path(folder).rglob("*.part"))
    return survived

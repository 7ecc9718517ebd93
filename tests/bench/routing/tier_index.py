"""How the disk tier's index scales: lookups, writes, start-up and size, by number of blocks."""

import argparse
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from random import Random

import numpy as np
import torch

from prefixserve.workers.cache.cache import Cache
from prefixserve.workers.cache.tiers.checksum import PageChecksum
from prefixserve.workers.cache.tiers.disk.files import cost_of
from prefixserve.workers.cache.tiers.disk.folder import Folder
from prefixserve.workers.cache.tiers.disk.store import FolderStore
from prefixserve.workers.cache.tiers.disk.tier import DiskTier
from prefixserve.workers.cache.tiers.tier_set import DEVICE
from prefixserve.workers.cache.tiers.tiers import Tiers
from prefixserve.workers.common.protocol.hashing import CacheIdentity, WorkerIdentity
from prefixserve.workers.common.protocol.worker_info import Capacity
from prefixserve.workers.runner.page_copier import PageCopier

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.measure import interleave, print_table, save_json

PAGE_BYTES, PROMPT_BLOCKS = 64, 256
CHECKSUM = PageChecksum(WorkerIdentity(CacheIdentity("m", "f", 16), *"abcdef"), [PAGE_BYTES])
rng = Random(0)


class Disk:
    """A full one, of tiny blocks. Times are the process's CPU time, in ms."""

    def __init__(self, path, blocks):
        self._open = partial(Folder, path, blocks * cost_of(PAGE_BYTES), None, CHECKSUM)
        self._folder, self._prompts = self._open(), []
        for _ in range(blocks // PROMPT_BLOCKS):
            self._write()

    def start_up(self):
        started, copier = time.process_time(), PageCopier(torch.empty(1, 9, PAGE_BYTES // 4), None)
        self._tiers = Tiers(Cache(Capacity(9, 9, 9, 9, 16)), copier)
        store = FolderStore(self._open(), copier, self._tiers.wake)
        self._tiers.add(DiskTier(self._tiers.tier_set, store))
        elapsed_s = time.process_time() - started
        store.close()
        return 1000 * elapsed_s

    def lookup(self):
        """Each of 200 prompts, as a router would send it: equal hashes, but other objects."""
        prompts = [[bytes(bytearray(h)) for h in p] for p in rng.choices(self._prompts, k=200)]
        started = time.process_time()
        for hashes in prompts:
            assert self._tiers.tier_set.match(hashes, [DEVICE, DiskTier.name]) == PROMPT_BLOCKS
        return 1000 * (time.process_time() - started) / len(prompts)

    def write(self):
        started = time.process_time()
        self._write()
        return 1000 * (time.process_time() - started)

    def megabytes(self):
        self._folder.index.close()
        return sum(path.stat().st_size for path in self._folder.root.glob("index*")) / 1e6

    def _write(self):
        self._prompts.append(hashes := [rng.randbytes(16) for _ in range(PROMPT_BLOCKS)])
        memory = np.zeros((PROMPT_BLOCKS, PAGE_BYTES), np.uint8)
        self._folder.write([(each, 0) for each in hashes], [""] * PROMPT_BLOCKS, memory)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, nargs="+", default=[2560, 25600])
    parser.add_argument("--json")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        folders = {n: stack.enter_context(tempfile.TemporaryDirectory()) for n in arguments.blocks}
        disks = {blocks: Disk(folder, blocks) for blocks, folder in folders.items()}
        results = {
            f"{name}_ms": interleave({n: getattr(disk, name) for n, disk in disks.items()}, 5)
            for name in ("start_up", "lookup", "write")
        }
        results["index_mb"] = {blocks: disk.megabytes() for blocks, disk in disks.items()}
    rows = [[blocks, *(column[blocks] for column in results.values())] for blocks in disks]
    print_table(["Blocks", *results], rows)
    save_json(arguments.json, results)


if __name__ == "__main__":
    main()

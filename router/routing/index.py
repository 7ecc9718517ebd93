"""Who holds what: the blocks in each worker's tiers, and those that it is about to compute."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import count, groupby
from typing import NamedTuple

from ...workers.common.protocol.events import DISK, HOST
from ...workers.common.protocol.snapshots import snapshot_key

DEVICE = "device"
_PROMISED, _DEVICE, _HOST, _DISK = 1, 2, 4, 8
_TIER_BITS = {DEVICE: _DEVICE, HOST: _HOST, DISK: _DISK}
_WIDTH, _ANYWHERE = 4, 15


class Match(NamedTuple):
    """A worker's part of a prompt, in blocks."""

    depth: int = 0  # leading blocks that it holds in any tier, or is about to
    host: int = 0  # of those, how many are no nearer than its host memory
    disk: int = 0
    active: int = 0  # and how many a request in flight has too
    stored_depth: int = 0  # leading blocks that a peer could fetch now


class PrefixIndex:
    """Maps a block to four bits for each worker, so one walk matches every worker and tier.

    A snapshot of recurrent state is held like a block, under its `snapshot_key`.
    """

    def __init__(self) -> None:
        self._holders: dict[bytes, int] = {}
        self._shifts: dict[str, int] = {}
        self._promised: dict[str, Counter[bytes]] = {}

    def __len__(self) -> int:
        return len(self._holders)

    def add_worker(self, worker: str) -> None:
        taken = set(self._shifts.values())
        self._shifts[worker] = next(shift for shift in count(0, _WIDTH) if shift not in taken)
        self._promised[worker] = Counter()

    def remove_worker(self, worker: str) -> None:
        bits = _ANYWHERE << self._shifts.pop(worker)
        self._drop(bits, [block for block, holders in self._holders.items() if holders & bits])
        del self._promised[worker]

    def store(self, worker: str, hashes: Iterable[bytes], tier: str = DEVICE) -> None:
        self._hold(_TIER_BITS[tier] << self._shifts[worker], hashes)

    def evict(self, worker: str, hashes: Iterable[bytes], tier: str = DEVICE) -> None:
        self._drop(_TIER_BITS[tier] << self._shifts[worker], hashes)

    def promise(self, worker: str, hashes: Sequence[bytes]) -> None:
        """Count a prompt in flight as held, until it is withdrawn."""
        self._promised[worker].update(hashes)
        self._hold(_PROMISED << self._shifts[worker], hashes)

    def withdraw(self, worker: str, hashes: Sequence[bytes]) -> None:
        promised, gone = self._promised[worker], []
        for block in hashes:
            if (others := promised.pop(block) - 1) > 0:
                promised[block] = others
            else:
                gone.append(block)
        self._drop(_PROMISED << self._shifts[worker], gone)

    def promises(self, block: bytes) -> int:
        """How many prompts in flight have this block."""
        return sum([promised.get(block, 0) for promised in self._promised.values()])

    def promised_blocks(self, worker: str) -> int:
        """The distinct blocks of its prompts in flight."""
        return len(self._promised[worker])

    def match(self, hashes: Sequence[bytes], recurrent: bool = False) -> dict[str, Match]:
        """A `recurrent` model's match ends at a snapshot."""
        runs = []  # of blocks with the same holders
        for holders, blocks in groupby(map(self._holders.get, hashes)):
            if holders is None:
                break
            runs.append((holders, len(list(blocks))))
        matches = {}
        for worker, shift in self._shifts.items():
            match = _walk(runs, shift, len(hashes))
            if recurrent:
                match = _walk(runs, shift, self._resumable(hashes, match.depth, _ANYWHERE << shift))
                stored = (_ANYWHERE ^ _PROMISED) << shift
                match = match._replace(
                    stored_depth=self._resumable(hashes, match.stored_depth, stored)
                )
            matches[worker] = match
        return matches

    def _resumable(self, hashes: Sequence[bytes], depth: int, bits: int) -> int:
        """The most leading blocks, up to `depth`, after which there is a snapshot."""
        while depth and not self._holders.get(snapshot_key(hashes[depth - 1]), 0) & bits:
            depth -= 1
        return depth

    def _hold(self, bit: int, hashes: Iterable[bytes]) -> None:
        holders = self._holders
        for block in hashes:
            holders[block] = holders.get(block, 0) | bit

    def _drop(self, bits: int, hashes: Iterable[bytes]) -> None:
        holders, others = self._holders, ~bits
        for block in hashes:
            if left := holders.pop(block, 0) & others:
                holders[block] = left


def _walk(runs: Iterable[tuple[int, int]], shift: int, limit: int) -> Match:
    depth = host = disk = active = stored_depth = 0
    for holders, length in runs:
        if not (bits := holders >> shift & _ANYWHERE):
            break
        length = min(length, limit - depth)
        if bits != _PROMISED and stored_depth == depth:
            stored_depth += length
        depth += length
        if bits & _PROMISED:
            active += length
        elif bits == _DISK:
            disk += length
        elif not bits & _DEVICE:
            host += length
    return Match(depth, host, disk, active, stored_depth)

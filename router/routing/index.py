"""Who holds what: the blocks that each worker has published or is about to compute."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import count

from ...workers.protocol.snapshots import snapshot_key


class PrefixIndex:
    """Maps a block to the set of its holders, as bits, so one walk matches every worker.

    A snapshot of recurrent state is held like a block, under its `snapshot_key`.
    """

    def __init__(self) -> None:
        self._holders: dict[bytes, int] = {}
        self._bits: dict[str, int] = {}
        self._stored: dict[str, set[bytes]] = {}
        self._promised: dict[str, Counter[bytes]] = {}

    def __len__(self) -> int:
        return len(self._holders)

    def add_worker(self, worker: str) -> None:
        taken = set(self._bits.values())
        self._bits[worker] = next(1 << place for place in count() if 1 << place not in taken)
        self._stored[worker] = set()
        self._promised[worker] = Counter()

    def remove_worker(self, worker: str) -> None:
        self._drop(worker, self._stored.pop(worker).union(self._promised.pop(worker)))
        del self._bits[worker]

    def store(self, worker: str, hashes: Sequence[bytes]) -> None:
        self._stored[worker].update(hashes)
        self._hold(worker, hashes)

    def evict(self, worker: str, hashes: Sequence[bytes]) -> None:
        self._stored[worker].difference_update(hashes)
        promised = self._promised[worker]
        self._drop(worker, [block for block in hashes if block not in promised])

    def promise(self, worker: str, hashes: Sequence[bytes]) -> None:
        """Count a prompt in flight as held, until it is withdrawn."""
        self._promised[worker].update(hashes)
        self._hold(worker, hashes)

    def withdraw(self, worker: str, hashes: Sequence[bytes]) -> None:
        promised, stored = self._promised[worker], self._stored[worker]
        gone = []
        for block in hashes:
            if (others := promised.pop(block) - 1) > 0:
                promised[block] = others
            elif block not in stored:
                gone.append(block)
        self._drop(worker, gone)

    def promises(self, block: bytes) -> int:
        """How many prompts in flight have this block."""
        return sum([promised.get(block, 0) for promised in self._promised.values()])

    def match(self, hashes: Sequence[bytes]) -> dict[str, int]:
        """How many leading blocks each worker holds."""
        holders = self._holders
        matching = sum(self._bits.values())
        endings = []
        for depth, block in enumerate(hashes):
            if (still := matching & holders.get(block, 0)) != matching:
                endings.append((depth, matching ^ still))
                if not (matching := still):
                    break
        depths = dict.fromkeys(self._bits, len(hashes))
        workers = {bit: worker for worker, bit in self._bits.items()}
        for depth, ended in endings:
            while bit := ended & -ended:
                depths[workers[bit]] = depth
                ended ^= bit
        return depths

    def resumable(self, worker: str, hashes: Sequence[bytes], depth: int) -> int:
        """The most leading blocks, up to `depth`, after which the worker has a snapshot."""
        holders, bit = self._holders, self._bits[worker]
        while depth and not holders.get(snapshot_key(hashes[depth - 1]), 0) & bit:
            depth -= 1
        return depth

    def _hold(self, worker: str, hashes: Iterable[bytes]) -> None:
        holders, bit = self._holders, self._bits[worker]
        for block in hashes:
            holders[block] = holders.get(block, 0) | bit

    def _drop(self, worker: str, hashes: Iterable[bytes]) -> None:
        holders, others = self._holders, ~self._bits[worker]
        for block in hashes:
            if left := holders.pop(block, 0) & others:
                holders[block] = left

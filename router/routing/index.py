"""The prefix index: which blocks each worker stores, in which tier, or is about to compute."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import count, groupby
from types import MappingProxyType
from typing import NamedTuple

from ...workers.common.protocol.snapshots import snapshot_key

DEVICE = "device"  # the name of a worker's own block pool, which is nearer than any tier
_IN_FLIGHT = "in flight"  # the blocks of prompts that this router has sent are indexed like a tier


class Match(NamedTuple):
    """How much of a prompt's prefix one worker has. Every count is in blocks."""

    depth: int = 0  # the leading blocks that the worker stores anywhere, or is about to compute
    # How many of those must be loaded onto the device, counted under the nearest tier with each.
    offloaded: Mapping[str, int] = MappingProxyType({})
    active: int = 0  # how many of the `depth` blocks a request in flight has too
    stored_depth: int = 0  # the leading blocks that a peer could fetch now


class PrefixIndex:
    """Maps each block's hash to a bit set, which has one bit for each tier of each worker.

    One pass over a prompt's hashes therefore matches every worker and tier. A snapshot of
    recurrent state is indexed like a block, under its `snapshot_key`.
    """

    def __init__(self) -> None:
        self._holders: dict[bytes, int] = {}  # the bit set of each block
        # For each worker, the position of each tier's bit. The nearest tier comes first.
        self._shifts: dict[str, dict[str, int]] = {}
        self._masks: defaultdict[str, int] = defaultdict(int)  # all the bits of each worker
        # For each worker, how many prompts in flight have each block.
        self._in_flight: dict[str, Counter[bytes]] = {}

    def __len__(self) -> int:
        return len(self._holders)

    def add_worker(self, worker: str) -> None:
        self._shifts[worker] = {}
        self._in_flight[worker] = Counter()
        self.add_tier(worker, _IN_FLIGHT)
        self.add_tier(worker, DEVICE)

    def add_tier(self, worker: str, tier: str) -> None:
        """Give a worker's tier a bit, unless it has one. Add the nearest tier first."""
        if tier not in self._shifts[worker]:
            taken = {shift for shifts in self._shifts.values() for shift in shifts.values()}
            free = next(shift for shift in count() if shift not in taken)
            self._shifts[worker][tier] = free
            self._masks[worker] |= 1 << free

    def remove_worker(self, worker: str) -> None:
        """Forget a worker and all of its blocks."""
        mask = self._masks.pop(worker)
        self._clear(mask, [block for block, holders in self._holders.items() if holders & mask])
        del self._shifts[worker], self._in_flight[worker]

    def store(self, worker: str, hashes: Iterable[bytes], tier: str = DEVICE) -> None:
        """Record that one of a worker's tiers has gained these blocks."""
        bit = self._bit(worker, tier)
        holders = self._holders
        for block in hashes:
            holders[block] = holders.get(block, 0) | bit

    def evict(self, worker: str, hashes: Iterable[bytes], tier: str = DEVICE) -> None:
        """Record that one of a worker's tiers has lost these blocks."""
        self._clear(self._bit(worker, tier), hashes)

    def add_in_flight(self, worker: str, hashes: Sequence[bytes]) -> None:
        """Credit a worker with the blocks of a prompt that it was sent."""
        self._in_flight[worker].update(hashes)
        self.store(worker, hashes, _IN_FLIGHT)

    def remove_in_flight(self, worker: str, hashes: Sequence[bytes]) -> None:
        """Undo one `add_in_flight`. Blocks that another prompt in flight has stay credited."""
        prompts = self._in_flight[worker]
        gone = []
        for block in hashes:
            others = prompts.pop(block) - 1
            if others > 0:
                prompts[block] = others
            else:
                gone.append(block)
        self._clear(self._bit(worker, _IN_FLIGHT), gone)

    def in_flight_prompts(self, block: bytes) -> int:
        """Return how many prompts in flight, at all workers, have this block."""
        return sum([prompts.get(block, 0) for prompts in self._in_flight.values()])

    def in_flight_blocks(self, worker: str) -> int:
        """Return how many distinct blocks the prompts in flight at a worker have."""
        return len(self._in_flight[worker])

    def match(self, hashes: Sequence[bytes], recurrent: bool = False) -> dict[str, Match]:
        """Return every worker's match for a prompt.

        If the model is `recurrent`, a match is cut back to the last snapshot that the worker has.
        """
        runs = []  # (bit set, length) for each run of blocks that have the same holders
        for holders, blocks in groupby(map(self._holders.get, hashes)):
            if holders is None:
                break
            runs.append((holders, len(list(blocks))))
        matches = {}
        for worker, mask in self._masks.items():
            match = self._match_worker(worker, runs, len(hashes))
            if recurrent:
                match = self._match_worker(worker, runs, self._resumable(hashes, match.depth, mask))
                stored_mask = mask & ~self._bit(worker, _IN_FLIGHT)
                stored_depth = self._resumable(hashes, match.stored_depth, stored_mask)
                match = match._replace(stored_depth=stored_depth)
            matches[worker] = match
        return matches

    def _match_worker(self, worker: str, runs: Iterable[tuple[int, int]], limit: int) -> Match:
        """Return one worker's match, of at most `limit` blocks."""
        shifts = self._shifts[worker]
        mask = self._masks[worker]
        in_flight_bit = 1 << shifts[_IN_FLIGHT]
        device_bit = 1 << shifts[DEVICE]
        depth = active = stored_depth = 0
        offloaded: dict[str, int] = {}
        for holders, length in runs:
            bits = holders & mask
            if not bits or depth == limit:
                break
            length = min(length, limit - depth)
            if bits != in_flight_bit and stored_depth == depth:
                stored_depth += length
            depth += length
            if bits & in_flight_bit:
                active += length
            elif not bits & device_bit:
                nearest = next(tier for tier, shift in shifts.items() if bits >> shift & 1)
                offloaded[nearest] = offloaded.get(nearest, 0) + length
        return Match(depth, offloaded, active, stored_depth)

    def _resumable(self, hashes: Sequence[bytes], depth: int, mask: int) -> int:
        """Return the most leading blocks, up to `depth`, after which `mask` has a snapshot."""
        while depth and not self._holders.get(snapshot_key(hashes[depth - 1]), 0) & mask:
            depth -= 1
        return depth

    def _bit(self, worker: str, tier: str) -> int:
        self.add_tier(worker, tier)
        return 1 << self._shifts[worker][tier]

    def _clear(self, mask: int, hashes: Iterable[bytes]) -> None:
        """Clear bits of these blocks, and drop the blocks that no worker has any longer."""
        holders = self._holders
        other_bits = ~mask
        for block in hashes:
            if left := holders.pop(block, 0) & other_bits:
                holders[block] = left

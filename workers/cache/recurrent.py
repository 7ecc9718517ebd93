"""The block table of a model with recurrent layers, which also tracks the sequence's state."""

from collections.abc import Collection, Sequence
from typing import Self

from msgspec import Struct

from ..common.protocol.snapshots import snapshot_key
from .pool import STATES, BlockPool, Page
from .states import StatePool
from .table import BlockMap, BlockTable

NO_SLOT = -1
# An answer keeps snapshots at its last few block boundaries, since it may end at any token and a
# chat template may trim its end before the next turn.
ANSWER_SNAPSHOTS = 2


class StateChunk(Struct, frozen=True, gc=False):
    """What one query chunk does with recurrent state. Its last `len(logs)` tokens are drafts."""

    source: int  # the slot to start from, or `NO_SLOT` at the start of a sequence
    target: int  # gets the state after the last token that is no draft, if there is one
    replays: Sequence[int] = ()  # log rows of the tokens between the source and the chunk
    logs: Sequence[int] = ()  # the log row that keeps each draft
    snapshots: Sequence[tuple[int, int]] = ()  # (tokens into the chunk, slot to save to)
    # If only the device knows the chunk's start, the slot for a token that ends a block.
    # That device also drops the rows of rejected drafts from `replays`.
    boundary_snapshot: int = NO_SLOT


class RecurrentTable(BlockTable):
    """A block table that also holds the slot with the sequence's recurrent state.

    A step calls `reserve`, then `reserve_log` if it has drafts, then `feed`, then `commit`.

    Recurrent state cannot be rolled back, so each draft token's update goes to a row of a log. The
    sequence's state is what its slot holds, followed by the logged tokens. Rejected drafts are
    undone by dropping their rows, and accepted ones are replayed into the slot by a later step.
    """

    def __init__(
        self, pool: BlockPool, block_size: int, windows: Sequence[int | None], states: StatePool
    ) -> None:
        super().__init__(pool, block_size, windows)
        self.states = states
        self._clear()

    def _clear(self) -> None:
        self._slot = NO_SLOT  # has the state after `_slot_tokens` tokens; may be shared
        self._slot_tokens = 0
        self._target = NO_SLOT  # the slot that only this sequence may write
        self._borrowed = NO_SLOT  # a shared slot that the step in progress still reads
        self._logged: list[int] = []  # the rows of the tokens after `_slot_tokens`
        self._replayed: list[int] = []  # rows that the step in progress reads for the last time
        self._draft_rows: list[int] = []  # reserved for the next chunk
        self._snapshots: list[tuple[int, int]] = []  # (tokens, slot), not published yet
        self._unsettled: StateChunk | None = None  # fed before the last chunk's commit
        self._answer_snapshots: list[bytes] = []  # block hashes of the answer's last snapshots

    def awaits(self, hashes: Sequence[bytes], computing: Collection[bytes | None]) -> bool:
        """Return whether another request is computing any of the missing blocks.

        Waiting pays even if that is not the first missing block, because the other request will
        leave a snapshot where the two prompts diverge.
        """
        return any(block_hash in computing for block_hash in hashes)

    def pages(self, hashes: Sequence[bytes]) -> list[Page]:
        return super().pages(hashes) + [(snapshot_key(last), STATES) for last in hashes[-1:]]

    def adopt(self, hashes: Sequence[bytes]) -> None:
        super().adopt(hashes)
        if hashes and (slot := self.states.snapshot(hashes[-1])) is not None:
            self.states.reuse([slot])
            self._slot = slot
            self._slot_tokens = len(hashes) * self.block_size

    def reserve(self, start: int, end: int, copies: list[tuple[int, int]]) -> bool:
        """Reserve the KV blocks, and a state slot that only this sequence may write.

        The sequence keeps its current slot if that is neither shared nor a snapshot. It takes over
        a snapshot that only it refers to if no other slot is available.
        """
        states = self.states
        slot = self._slot
        if self._target != NO_SLOT:
            return super().reserve(start, end, copies)
        sole_holder = slot != NO_SLOT and states.references[slot] == 1
        if not sole_holder and not states.available:
            return False
        if not super().reserve(start, end, copies):
            return False
        if sole_holder and not states.is_writable(slot) and not states.available:
            states.withdraw(slot)
        self._target = slot if sole_holder and states.is_writable(slot) else states.allocate()
        return True

    def reserve_log(self, drafts: int) -> int:
        """Reserve a log row for as many of the drafts as possible, and return how many."""
        free = self.states.free_rows
        free += self._draft_rows
        self._draft_rows = [free.pop() for _ in range(min(drafts, len(free)))]
        return len(self._draft_rows)

    def feed(
        self, start: int, count: int, drafts: int, hashes: Sequence[bytes], answer_start: int
    ) -> StateChunk:
        """Plan the state's part in a chunk of `count` tokens from `start`, followed by `drafts`.

        Snapshots take spare slots, so call this once every sequence of the step has reserved.
        """
        source = self._slot
        replays = self._logged
        logs = self._draft_rows[:drafts]
        self._draft_rows = self._draft_rows[drafts:]
        if count:
            if source not in (NO_SLOT, self._target):
                self._borrowed = source
            self._slot = self._target
            self._slot_tokens = start + count
            self._replayed = self._replayed + replays
            self._logged = []
        self._logged = self._logged + logs
        snapshots = []
        for end in self._snapshot_ends(start, count, drafts, hashes, answer_start):
            if (slot := self.states.allocate_spare()) is not None:
                self._snapshots.append((end, slot))
                snapshots.append((end - start, slot))
        return StateChunk(source, self._target, replays, logs, snapshots)

    def feed_unsettled(self, start: int, unsettled: int, drafts: int) -> StateChunk:
        """Plan one token and `drafts`, while the last chunk's drafts are still being verified.

        The token lies at `start`, or up to `unsettled` positions later. The next `commit` is that
        of the last chunk, and tells which. The chunk must be no longer than a block.
        """
        logs = self._draft_rows[:drafts]
        self._draft_rows = self._draft_rows[drafts:]
        snapshot = None
        if (start + unsettled + 1 + drafts) // self.block_size > start // self.block_size:
            snapshot = self.states.allocate_spare()
        snapshot = NO_SLOT if snapshot is None else snapshot
        self._unsettled = StateChunk(self._slot, self._target, self._logged, logs, (), snapshot)
        return self._unsettled

    def commit(self, computed: int, hashes: Sequence[bytes], keep_spare: bool = False) -> None:
        super().commit(computed, hashes, keep_spare)
        snapshots, self._snapshots = self._snapshots, []
        for end, slot in snapshots:
            if end <= computed:
                slot = self._publish(slot, hashes[end // self.block_size - 1])
            self.states.release(slot)
        self._end_step(accepted=computed - self._slot_tokens)
        self.commit_at = 0  # every step needs a commit, to release its rows and slots
        self._settle(computed)

    def fork(self) -> Self:
        assert not self._logged and self._target in (NO_SLOT, self._slot), "fork between steps"
        child = super().fork()
        self._target = NO_SLOT
        child._slot = self._slot
        child._slot_tokens = self._slot_tokens
        child._answer_snapshots = self._answer_snapshots[:]
        if self._slot != NO_SLOT:
            self.states.acquire(self._slot)
        return child

    def release(self) -> None:
        super().release()
        self._end_step(accepted=0)
        self._settle(self._slot_tokens)
        self._end_step(accepted=0)
        held = {self._slot, self._target} | {slot for _, slot in self._snapshots}
        for slot in held - {NO_SLOT}:
            self.states.release(slot)
        self.states.keep(self._answer_snapshots)
        self._clear()

    def abandon(self, survivors: Sequence[Self]) -> None:
        shared = {block_hash for table in survivors for block_hash in table._answer_snapshots}
        if survivors:
            self.states.evict_first(key for key in self._answer_snapshots if key not in shared)
            self._answer_snapshots.clear()
        self.release()

    def _empty(self) -> Self:
        return type(self)(self.pool, self.block_size, self.windows, self.states)

    def _end_step(self, accepted: int) -> None:
        """Release what only the last step needed, and the rows of rejected drafts."""
        self.states.free_rows += self._replayed + self._draft_rows + self._logged[accepted:]
        self._replayed = []
        self._draft_rows = []
        self._logged = self._logged[:accepted]
        if self._borrowed != NO_SLOT:
            self.states.release(self._borrowed)
        self._borrowed = NO_SLOT

    def _settle(self, start: int) -> None:
        """Do what `feed` would have done for the unsettled chunk, now that its start is known."""
        chunk, self._unsettled = self._unsettled, None
        if chunk is None:
            return
        self._slot_tokens = start + 1
        self._replayed = self._logged
        self._logged = list(chunk.logs)
        if chunk.boundary_snapshot != NO_SLOT:
            end = (start // self.block_size + 1) * self.block_size
            if end <= start + 1 + len(chunk.logs):
                self._snapshots.append((end, chunk.boundary_snapshot))
            else:
                self.states.release(chunk.boundary_snapshot)

    def _snapshot_ends(
        self, start: int, count: int, drafts: int, hashes: Sequence[bytes], answer_start: int
    ) -> list[int]:
        """Return the chunk's block boundaries, in tokens, that should get a new snapshot."""
        size = self.block_size
        states = self.states
        ends = []
        for depth in range(start // size + 1, (start + count + drafts) // size + 1):
            known = depth <= len(hashes) and depth * size <= start + count
            if known and states.snapshot(hashes[depth - 1]) is not None:
                states.evict_last([hashes[depth - 1]])
            elif depth * size >= answer_start or (known and hashes[depth - 1] in states.wanted):
                ends.append(depth * size)
        return ends

    def _publish(self, slot: int, block_hash: bytes) -> int:
        """Publish a snapshot, and return the slot that holds it.

        An answer keeps only its last `ANSWER_SNAPSHOTS` snapshots, so older ones are marked to be
        evicted first.
        """
        if block_hash in self.states.wanted:
            self.states.keep([block_hash])
        else:
            self._answer_snapshots.append(block_hash)
            self.states.evict_first(self._answer_snapshots[:-ANSWER_SNAPSHOTS])
            del self._answer_snapshots[:-ANSWER_SNAPSHOTS]
        return self.states.publish(slot, snapshot_key(block_hash), STATES, self.owner)

    def _block_map(self) -> BlockMap:
        return [*self.pool.published, *self.states.published]

    def _last_missing(self, hashes: Sequence[bytes], count: int, block_map: BlockMap) -> int | None:
        if count and snapshot_key(hashes[count - 1]) not in block_map[STATES]:
            return count - 1
        return super()._last_missing(hashes, count, block_map)

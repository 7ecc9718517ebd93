"""One sequence's blocks and its recurrent state, behind the calls of a block table."""

from collections.abc import Collection, Sequence
from typing import Self

from msgspec import Struct

from ..common.protocol.snapshots import snapshot_key
from .pool import STATES, BlockPool, Page
from .states import StatePool
from .table import BlockMap, BlockTable

NO_SLOT = -1
# Nobody knows where an answer will end, or how much of its end a template will trim.
ANSWER_SNAPSHOTS = 2


class StateChunk(Struct, frozen=True, gc=False):
    """What a span does with recurrent state. Its last `len(logs)` tokens are drafts."""

    source: int  # the slot to start from, or `NO_SLOT` at the start of a sequence
    target: int  # gets the state after the last token that is no draft, if there is one
    replays: Sequence[int] = ()  # log rows of the tokens between the source's and the span's
    logs: Sequence[int] = ()  # the log row that keeps each draft
    snapshots: Sequence[tuple[int, int]] = ()  # (tokens of the span, slot for the state after them)


class RecurrentTable(BlockTable):
    """A step is `reserve`, any `reserve_log`, `feed` and then `commit`.

    The sequence's state is what its slot holds, followed by the logged tokens. So dropping log
    rows takes back rejected drafts.
    """

    def __init__(
        self, pool: BlockPool, block_size: int, windows: Sequence[int | None], states: StatePool
    ) -> None:
        super().__init__(pool, block_size, windows)
        self.states = states
        self._clear()

    def _clear(self) -> None:
        self._slot = NO_SLOT  # has the state after `_saved` tokens; may be shared
        self._saved = 0
        self._target = NO_SLOT  # the sequence's own slot
        self._left = NO_SLOT  # another's slot that the step in progress reads
        self._logged: list[int] = []  # the rows of the tokens after `_saved`
        self._replayed: list[int] = []  # rows that the step in progress reads for the last time
        self._draft_rows: list[int] = []  # reserved for the next span
        self._snapshots: list[tuple[int, int]] = []  # (tokens, slot), not published yet
        self._log_context: list[bytes] = []  # the answer's last snapshots

    def awaits(self, hashes: Sequence[bytes], computing: Collection[bytes | None]) -> bool:
        """Whoever computes any of these blocks leaves a snapshot where the two prompts part."""
        return any(block_hash in computing for block_hash in hashes)

    def pages(self, hashes: Sequence[bytes]) -> list[Page]:
        return super().pages(hashes) + [(snapshot_key(last), STATES) for last in hashes[-1:]]

    def adopt(self, hashes: Sequence[bytes]) -> None:
        super().adopt(hashes)
        if hashes and (slot := self.states.snapshot(hashes[-1])) is not None:
            self.states.reuse([slot])
            self._slot, self._saved = slot, len(hashes) * self.block_size

    def reserve(self, start: int, end: int, copies: list[tuple[int, int]]) -> bool:
        states, slot = self.states, self._slot
        if self._target != NO_SLOT:
            return super().reserve(start, end, copies)
        alone = slot != NO_SLOT and states.references[slot] == 1
        if not (alone or states.available) or not super().reserve(start, end, copies):
            return False
        if alone and not states.is_writable(slot) and not states.available:
            states.withdraw(slot)
        self._target = slot if alone and states.is_writable(slot) else states.allocate()
        return True

    def reserve_log(self, drafts: int) -> int:
        free = self.states.free_rows
        self._draft_rows = [free.pop() for _ in range(min(drafts, len(free)))]
        return len(self._draft_rows)

    def feed(
        self, start: int, count: int, drafts: int, hashes: Sequence[bytes], answer_start: int
    ) -> StateChunk:
        """For `count` tokens from `start` on, and then `drafts`.

        Snapshots take spare slots, so call this once every sequence of the step has reserved.
        """
        source, replays, logs = self._slot, self._logged, self._draft_rows[:drafts]
        self._draft_rows = self._draft_rows[drafts:]
        if count:
            if source not in (NO_SLOT, self._target):
                self._left = source
            self._slot, self._saved = self._target, start + count
            self._replayed, self._logged = self._replayed + replays, []
        self._logged = self._logged + logs
        snapshots = []
        for end in self._snapshot_ends(start, count, drafts, hashes, answer_start):
            if (slot := self.states.allocate_spare()) is not None:
                self._snapshots.append((end, slot))
                snapshots.append((end - start, slot))
        return StateChunk(source, self._target, replays, logs, snapshots)

    def commit(self, computed: int, hashes: Sequence[bytes]) -> None:
        super().commit(computed, hashes)
        snapshots, self._snapshots = self._snapshots, []
        for end, slot in snapshots:
            if end <= computed:
                slot = self._publish(slot, hashes[end // self.block_size - 1])
            self.states.release(slot)
        self._settle(accepted=computed - self._saved)
        self.commit_at = 0  # every step leaves something to settle

    def fork(self) -> Self:
        assert not self._logged and self._target in (NO_SLOT, self._slot), "fork between steps"
        twin = super().fork()
        self._target = NO_SLOT
        twin._slot, twin._saved, twin._log_context = self._slot, self._saved, self._log_context[:]
        if self._slot != NO_SLOT:
            self.states.acquire(self._slot)
        return twin

    def release(self) -> None:
        super().release()
        self._settle(accepted=0)
        for slot in {self._slot, self._target, *(slot for _, slot in self._snapshots)} - {NO_SLOT}:
            self.states.release(slot)
        self.states.keep(self._log_context)
        self._clear()

    def abandon(self, survivors: Sequence[Self]) -> None:
        shared = {block_hash for table in survivors for block_hash in table._log_context}
        if survivors:
            self.states.evict_first(each for each in self._log_context if each not in shared)
            self._log_context.clear()
        self.release()

    def _empty(self) -> Self:
        return type(self)(self.pool, self.block_size, self.windows, self.states)

    def _settle(self, accepted: int) -> None:
        """Give back what only the last step needed."""
        self.states.free_rows += self._replayed + self._draft_rows + self._logged[accepted:]
        self._replayed, self._draft_rows, self._logged = [], [], self._logged[:accepted]
        if self._left != NO_SLOT:
            self.states.release(self._left)
        self._left = NO_SLOT

    def _snapshot_ends(
        self, start: int, count: int, drafts: int, hashes: Sequence[bytes], answer_start: int
    ) -> list[int]:
        size, states, ends = self.block_size, self.states, []
        for depth in range(start // size + 1, (start + count + drafts) // size + 1):
            known = depth <= len(hashes) and depth * size <= start + count
            if known and states.snapshot(hashes[depth - 1]) is not None:
                states.evict_last([hashes[depth - 1]])
            elif depth * size >= answer_start or (known and hashes[depth - 1] in states.wanted):
                ends.append(depth * size)
        return ends

    def _publish(self, slot: int, block_hash: bytes) -> int:
        if block_hash in self.states.wanted:
            self.states.keep([block_hash])
        else:
            self._log_context.append(block_hash)
            self.states.evict_first(self._log_context[:-ANSWER_SNAPSHOTS])
            del self._log_context[:-ANSWER_SNAPSHOTS]
        return self.states.publish(slot, snapshot_key(block_hash), STATES, self.owner)

    def _block_map(self) -> BlockMap:
        return [*self.pool.published, *self.states.published]

    def _last_missing(self, hashes: Sequence[bytes], count: int, block_map: BlockMap) -> int | None:
        if count and snapshot_key(hashes[count - 1]) not in block_map[STATES]:
            return count - 1
        return super()._last_missing(hashes, count, block_map)

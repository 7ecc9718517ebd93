"""Lets each sequence's KV catch up with its tokens, under one token budget a step."""

from collections import deque
from dataclasses import dataclass, field
from time import monotonic

from ..cache.cache import make_cache
from ..protocol.card import Capacity
from ..protocol.events import Load, Rates
from .adapter_slots import AdapterSlots
from .admission import AdmissionPolicy, Room, first_come_first_served
from .decoding import DecodingBatch
from .sequence import Sequence, SequenceGroup


@dataclass(slots=True)
class Plan:
    """Feed `counts[i]` tokens of `sequences[i]`, from its `computed` on, after the copies.

    The rows of the decoding batch are fed too, and are not among `sequences`.
    """

    budget: int  # tokens that the step could still take
    decodes: int = 0  # rows of the decoding batch
    sequences: list[Sequence] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)
    needs_images: SequenceGroup | None = None  # the first that waits for image features


class Scheduler:
    """A step is `schedule`, then any `reserve_drafts`, then the two kinds of `advance`."""

    def __init__(
        self,
        capacity: Capacity,
        max_adapters: int = 0,
        admission: AdmissionPolicy = first_come_first_served,
    ) -> None:
        self.capacity = capacity
        self._max_adapters, self._admission = max_adapters, admission
        self.cache = make_cache(capacity)
        self.pool = self.cache.blocks
        self.running: list[SequenceGroup] = []  # oldest first
        self.waiting: deque[SequenceGroup] = deque()
        self.decoding = DecodingBatch(capacity)  # of running sequences
        self.preemptions = 0

    @property
    def idle(self) -> bool:
        return not self.running and not self.waiting

    def add(self, seq_group: SequenceGroup) -> None:
        """The request must have passed `Capacity.check`."""
        for sequence in seq_group.sequences:
            sequence.table = self.cache.table()
        self.cache.expect(seq_group, seq_group.request, seq_group.prompt_hashes)
        blocks = seq_group.sequences[0].table.match(self._shareable_hashes(seq_group))
        seq_group.expected_tokens = blocks * self.capacity.block_size
        self.waiting.append(seq_group)

    def remove(self, seq_group: SequenceGroup) -> None:
        (self.running if seq_group in self.running else self.waiting).remove(seq_group)
        self._release(seq_group)
        self.cache.forget(seq_group)
        seq_group.sequences.clear()

    def branch(
        self, seq_group: SequenceGroup, pairs: list[tuple[Sequence, list[int]]]
    ) -> list[Sequence]:
        """Continue each parent with its tokens. One named twice is forked; one not named, freed."""
        children, unnamed = [], dict.fromkeys(seq_group.sequences)
        for parent, _ in pairs:
            child = parent
            if parent not in unnamed:
                child = Sequence(seq_group, parent.tokens, parent.hashes[:])
                child.table, child.computed = parent.table.fork(), parent.computed
            unnamed.pop(parent, None)
            children.append(child)
        survivors = [child.table for child in children]
        for sequence in unnamed:
            sequence.table.abandon(survivors)
        for child, (_, tokens) in zip(children, pairs, strict=True):
            child.tokens.extend(tokens)
        seq_group.sequences = children[:]
        return children

    def free(self, sequence: Sequence) -> None:
        self.decoding.leave(sequence)
        sequence.table.release()
        sequence.seq_group.sequences.remove(sequence)

    def schedule(self) -> Plan:
        preemptions = self.preemptions
        self._reserve_decoding()
        plan = Plan(self.capacity.step_tokens - len(self.decoding))
        for seq_group in self.running:  # preemption shortens this list from its end
            if seq_group.decoding:
                continue
            copied = len(plan.copies)
            while not self._plan(seq_group, plan):
                if self._preempt_newest() is seq_group:
                    del plan.copies[copied:]
                    break
        if self.waiting and self.preemptions == preemptions:
            self._admit(plan)
        plan.decodes = len(self.decoding)
        plan.budget = self.capacity.step_tokens - plan.decodes - sum(plan.counts)
        return plan

    def reserve_drafts(self, plan: Plan, sequence: Sequence, drafts: int) -> int:
        """How many drafts fit after a sequence's last token. Drafts never displace anything."""
        end, table = len(sequence.tokens), sequence.table
        drafts = table.reserve_log(min(drafts, plan.budget))
        if end + drafts > table.writable and not table.reserve(end, end + drafts, plan.copies):
            drafts = table.writable - end
        plan.budget -= drafts
        return drafts

    def advance(self, sequence: Sequence, computed: int) -> None:
        """Record that the first `computed` tokens, all of them committed, have valid KV."""
        sequence.computed = computed
        seq_group, table, size = sequence.seq_group, sequence.table, self.capacity.block_size
        if computed >= table.commit_at or table.writable - computed >= size:
            table.commit(computed, seq_group.hasher.extend(sequence.hashes, sequence.tokens))
        if computed == seq_group.trunk:
            self._fork_trunk(seq_group)

    def advance_decoding(self) -> None:
        """`advance` each row of the decoding batch by one token."""
        for sequence in self.decoding.advance():
            self.advance(sequence, sequence.computed)
            self.decoding.refresh(sequence)
        self.decoding.drop_finishing()

    def load(self, rates: Rates, adapters: frozenset[bytes] = frozenset()) -> Load:
        decoding, context_tokens = len(self.decoding), self.decoding.context_tokens
        prefills = [(each.expected_tokens, len(each.sequences[0].tokens)) for each in self.waiting]
        prefilling = [each.request.id for each in self.waiting]
        for seq_group in [each for each in self.running if not each.decoding]:
            for sequence in seq_group.computing():
                length = len(sequence.tokens)
                if length - sequence.computed > 1:
                    prefills.append((sequence.computed, length))
                    prefilling.append(seq_group.request.id)
                elif sequence.row is None:
                    decoding += 1
                    context_tokens += length
        return Load(
            running=len(self.running),
            waiting=len(self.waiting),
            prefill_tokens=sum(end - start for start, end in prefills),
            prefill_pairs=sum((end * end - start * start) // 2 for start, end in prefills),
            decoding=decoding,
            context_tokens=context_tokens,
            blocks_used=self.pool.used,
            blocks_total=self.pool.size,
            rates=rates,
            adapters=adapters,
            prefilling=frozenset(prefilling),
            step_tokens=self.capacity.step_tokens,
            max_sequences=self.capacity.sequences,
        )

    def _reserve_decoding(self) -> None:
        """A row has just written its last block, so it shares none and needs no copy."""
        for sequence in self.decoding.lacking_blocks():
            while sequence.row is not None:
                if sequence.table.reserve(sequence.computed, sequence.computed + 1, []):
                    self.decoding.refresh(sequence)
                    break
                self._preempt_newest()

    def _plan(self, seq_group: SequenceGroup, plan: Plan) -> bool:
        """Add what the budget allows of a request. If blocks run out, only its copies stay."""
        trunk, planned = seq_group.trunk, len(plan.counts)
        for sequence in seq_group.computing():
            start, table = sequence.computed, sequence.table
            end = min(trunk or len(sequence.tokens), start + plan.budget)
            if end == start or sequence.row is not None:
                continue
            if end > table.writable and not table.reserve(start, end, plan.copies):
                plan.budget += sum(plan.counts[planned:])
                del plan.sequences[planned:], plan.counts[planned:]
                return False
            plan.sequences.append(sequence)
            plan.counts.append(end - start)
            plan.budget -= end - start
        return True

    def _preempt_newest(self) -> SequenceGroup:
        seq_group = self.running.pop()
        seq_group.expected_tokens = seq_group.sequences[0].computed
        self._release(seq_group)
        self.waiting.appendleft(seq_group)
        self.preemptions += 1
        return seq_group

    def _admit(self, plan: Plan) -> None:
        """A request that waits for something of its own steps aside.

        One that lacks room or blocks ends the round, or smaller ones would pass it forever.
        """
        room = Room(self.capacity, self.running)
        if not room.fits(1) or not plan.budget:
            return
        slots = AdapterSlots(self._max_adapters, [each.adapter for each in self.running])
        planned = zip(plan.sequences, plan.counts, strict=True)
        computing = {_next_hash(sequence) for sequence, count in planned if count > 1}
        admitted = []
        for seq_group in self._admission(self.waiting, self.running):
            if not slots.claim(seq_group.adapter):
                continue
            if not room.fits(seq_group.request.num_sequences) or not plan.budget:
                break
            hashes, table = self._shareable_hashes(seq_group), seq_group.sequences[0].table
            hits = table.match(hashes)
            if table.awaits(hashes[hits:], computing):
                continue  # this step computes its next block for another request
            if seq_group.images and not seq_group.images.ready(hits * self.capacity.block_size):
                plan.needs_images = plan.needs_images or seq_group
                continue
            if not self._start(seq_group, hashes[:hits], plan):
                break
            admitted.append(seq_group)
            room.take(seq_group.request.num_sequences)
            computing.add(_next_hash(seq_group.sequences[0]))
        for seq_group in admitted:
            self.waiting.remove(seq_group)
        self.running += admitted

    def _start(self, seq_group: SequenceGroup, hit: list[bytes], plan: Plan) -> bool:
        """Start only if all its tokens so far fit: a lone first chunk would be preempted."""
        first, prompt_tokens = seq_group.sequences[0], len(seq_group.request.prompt)
        new_tokens = max(len(sequence.tokens) for sequence in seq_group.sequences) - prompt_tokens
        needed = self.capacity.blocks_needed(prompt_tokens, new_tokens, len(seq_group.sequences))
        first.table.adopt(hit)
        first.computed = cached = len(hit) * self.capacity.block_size
        seq_group.trunk = seq_group.shared_length() if len(seq_group.sequences) > 1 else None
        if cached == seq_group.trunk:
            self._fork_trunk(seq_group)
        if needed - len(first.table) > self.pool.available or not self._plan(seq_group, plan):
            self._release(seq_group)
            return False
        if seq_group.cached_tokens is None:
            seq_group.cached_tokens, seq_group.admitted_at = min(cached, prompt_tokens), monotonic()
        return True

    def _shareable_hashes(self, seq_group: SequenceGroup) -> list[bytes]:
        first, tokens = seq_group.sequences[0], seq_group.shared_length()
        if seq_group.reusable_tokens is not None:
            tokens = min(tokens, seq_group.reusable_tokens)
        hashes = seq_group.hasher.extend(first.hashes, first.tokens)
        return hashes[: tokens // self.capacity.block_size]

    def _fork_trunk(self, seq_group: SequenceGroup) -> None:
        first, *others = seq_group.sequences
        for sequence in others:
            sequence.table, sequence.computed = first.table.fork(), first.computed
        seq_group.trunk = None

    def _release(self, seq_group: SequenceGroup) -> None:
        for sequence in seq_group.sequences:
            self.decoding.leave(sequence)
            sequence.table.release()
            sequence.computed = 0


def _next_hash(sequence: Sequence) -> bytes | None:
    at = sequence.table.published
    return sequence.hashes[at] if at < len(sequence.hashes) else None

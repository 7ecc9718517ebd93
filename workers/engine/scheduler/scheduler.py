"""Lets each sequence's KV catch up with its tokens, under one token budget a step."""

from bisect import insort
from itertools import count
from operator import attrgetter
from time import monotonic

from ...cache.cache import make_cache
from ...cache.tiers.device_only import DeviceOnly
from ...common.protocol.events import Backlog, Load, Rates
from ...common.protocol.worker_info import Capacity
from ..sequence import Sequence, SequenceGroup
from .admission import AdmissionPolicy, SequenceBudget, shortest_first
from .chunk_sizing import UNTIMED, ChunkSizer
from .decoding import DecodingBatch
from .fair_queue import FairQueue
from .mask_budget import MaskBudget
from .plan import StepPlan
from .preemption import victim_of_pressure
from .prefill import PrefillRound


class Scheduler:
    """A step is `schedule`, then any `reserve_drafts`, then the two kinds of `advance`."""

    def __init__(
        self,
        capacity: Capacity,
        max_adapters: int = 0,
        admission: AdmissionPolicy = shortest_first,
    ) -> None:
        self.capacity = capacity
        self.max_adapters = max_adapters
        self.cache = make_cache(capacity)
        self.pool = self.cache.blocks
        self.tiers = DeviceOnly(self.cache)  # whoever builds the scheduler may replace this
        self.running: list[SequenceGroup] = []  # in the order in which they started
        self.waiting: list[SequenceGroup] = []  # oldest first
        self.decoding = DecodingBatch(capacity)  # of running sequences
        self.room, self.pace = SequenceBudget(capacity), ChunkSizer(capacity.step_tokens)
        self.shares = FairQueue(capacity.step_tokens, admission)
        self.mask_budget = MaskBudget()
        self.preemptions = 0
        self._arrivals = count()

    @property
    def idle(self) -> bool:
        return not self.running and not self.waiting

    def add(self, seq_group: SequenceGroup) -> None:
        """The request must have passed `Capacity.check`."""
        for sequence in seq_group.sequences:
            sequence.table = self.cache.table(seq_group.request.tenant.id)
        self.cache.expect(seq_group, seq_group.request, seq_group.prompt_hashes)
        first, most = seq_group.sequences[0], len(self.shareable_hashes(seq_group))
        blocks = self.tiers.expect(seq_group, seq_group.request, first.table, first.hashes, most)
        seq_group.arrival = next(self._arrivals)
        seq_group.expected_tokens = blocks * self.capacity.block_size
        self.waiting.append(seq_group)
        self.mask_budget.add(seq_group)

    def remove(self, seq_group: SequenceGroup) -> None:
        if seq_group.running:
            self._stop(seq_group)
        else:
            self.waiting.remove(seq_group)
        self._release(seq_group)
        self.tiers.forget(seq_group)
        self.cache.forget(seq_group)
        self.mask_budget.remove(seq_group)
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

    def schedule(self, rates: Rates = UNTIMED) -> StepPlan:
        """Sequences that decode go first, and prompts share the rest."""
        self.tiers.poll()
        preemptions, step_tokens = self.preemptions, self.capacity.step_tokens
        sitting_out = self._over_mask_budget(rates) if self.mask_budget else frozenset()
        plan = StepPlan(
            step_tokens - len(self.decoding), len(self.decoding), sitting_out=sitting_out
        )
        self._reserve_decoding(plan)
        begun = []
        for seq_group in [each for each in self.running if not each.decoding]:
            if seq_group.is_prefilling():
                begun.append(seq_group)
            else:
                self.feed(seq_group, plan, step_tokens)
        self.pace.begin(rates, step_tokens - plan.budget)
        begun = [each for each in begun if each.running]
        if contended := bool(begun or self.waiting):
            PrefillRound(self, plan, begun, admits=self.preemptions == preemptions).run()
        self.pace.end()
        self.shares.charge_step(contended)
        return plan

    def feed(self, seq_group: SequenceGroup, plan: StepPlan, tokens: int) -> None:
        """Plan at most so many tokens of a running request, and preempt if blocks run out."""
        while seq_group.running and not plan.add(seq_group, tokens):
            self._free_blocks(plan)

    def start(
        self,
        seq_group: SequenceGroup,
        hit: list[bytes],
        plan: StepPlan,
        tokens: int,
        owed_blocks: int,
    ) -> bool:
        """Start only if all its tokens so far fit: a lone first chunk would be preempted."""
        first, needed = seq_group.sequences[0], seq_group.blocks_needed(self.capacity)
        first.table.adopt(hit)
        first.computed = cached = len(hit) * self.capacity.block_size
        seq_group.trunk = seq_group.shared_length() if len(seq_group.sequences) > 1 else None
        if cached == seq_group.trunk:
            self._fork_trunk(seq_group)
        fits = needed - len(first.table) <= self.pool.available - self.tiers.reserved - owed_blocks
        if not (fits and plan.add(seq_group, tokens)):
            if fits:
                plan.drop(seq_group)
            self._release(seq_group)
            return False
        if seq_group.cached_tokens is None:
            seq_group.cached_tokens = min(cached, len(seq_group.request.prompt))
            seq_group.admitted_at, seq_group.load_s = monotonic(), self.tiers.loaded_s(seq_group)
        self.waiting.remove(seq_group)
        self.running.append(seq_group)
        seq_group.running = True
        self.room.take(seq_group.request.num_sequences)
        self.shares.started(seq_group)
        return True

    def preempt(self, seq_group: SequenceGroup, plan: StepPlan) -> None:
        plan.drop(seq_group)
        seq_group.expected_tokens = seq_group.sequences[0].computed
        seq_group.preempted_at = max(seq_group.preempted_at, seq_group.computed_tokens())
        self._stop(seq_group)
        self._release(seq_group)
        insort(self.waiting, seq_group, key=attrgetter("arrival"))
        self.preemptions += 1

    def reserve_drafts(self, plan: StepPlan, sequence: Sequence, drafts: int) -> int:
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
        prefilling = [each.request for each in self.waiting]
        for seq_group in [each for each in self.running if not each.decoding]:
            for sequence in seq_group.computing():
                length = len(sequence.tokens)
                if length - sequence.computed > 1:
                    prefills.append((sequence.computed, length))
                    prefilling.append(seq_group.request)
                elif sequence.row is None:
                    decoding += 1
                    context_tokens += length
        backlogs: dict[str, Backlog] = {}
        for request, (start, end) in zip(prefilling, prefills, strict=True):
            Backlog.extend(backlogs, request.tenant, end - start)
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
            prefilling=frozenset([request.id for request in prefilling]),
            backlogs=backlogs,
            tier_rates=self.tiers.rates,
            loading_s=self.tiers.loading_s,
            step_tokens=self.capacity.step_tokens,
            max_sequences=self.capacity.sequences,
        )

    def shareable_hashes(self, seq_group: SequenceGroup) -> list[bytes]:
        first, tokens = seq_group.sequences[0], seq_group.shared_length()
        if seq_group.reusable_tokens is not None:
            tokens = min(tokens, seq_group.reusable_tokens)
        hashes = seq_group.hasher.extend(first.hashes, first.tokens)
        return hashes[: tokens // self.capacity.block_size]

    def _over_mask_budget(self, rates: Rates) -> frozenset[Sequence]:
        """The sequences that sit this step out. Each gets a row again after its next draw."""
        sequences = self.mask_budget.sitting_out(self.running, rates, self.decoding.context_tokens)
        for sequence in sequences:
            self.decoding.leave(sequence)
        return frozenset(sequences)

    def _reserve_decoding(self, plan: StepPlan) -> None:
        """A row has just written its last block, so it shares none and needs no copy."""
        for sequence in self.decoding.lacking_blocks():
            while sequence.row is not None:
                if sequence.table.reserve(sequence.computed, sequence.computed + 1, []):
                    self.decoding.refresh(sequence)
                    break
                self._free_blocks(plan)

    def _free_blocks(self, plan: StepPlan) -> None:
        if not self.tiers.give_way():
            self.preempt(victim_of_pressure(self.running), plan)

    def _stop(self, seq_group: SequenceGroup) -> None:
        self.running.remove(seq_group)
        seq_group.running = False
        self.room.give_back(seq_group.request.num_sequences)
        self.shares.stopped(seq_group)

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

"""Decides which tokens each step computes: it admits, preempts and advances all sequences.

A request is not in a prefill or a decode phase. Each sequence has tokens and a count of those that
are computed, and the scheduler lets the count catch up, under one token budget for each step.
"""

from bisect import insort
from itertools import count
from operator import attrgetter
from time import monotonic

from ...cache.cache import make_cache
from ...cache.tiers.tiers import Tiers
from ...common.costs import prefill_pairs
from ...common.protocol.events import Backlog, Load, Rates
from ...common.protocol.worker_info import Capacity
from ..sampling.sample import Sample
from ..sequence import Sequence, SequenceGroup
from .admission import (
    AdapterGate,
    AdmissionPolicy,
    Candidate,
    Gate,
    ImageGate,
    SequenceBudget,
    SharedPrefixGate,
    TierLoadGate,
    shortest_first,
)
from .chunk_sizing import UNTIMED, ChunkSizer
from .decoding import DecodingBatch
from .fair_queue import FairQueue
from .mask_budget import MaskBudget
from .plan import StepPlan
from .preemption import (
    Size,
    size_in_sequences,
    size_in_tokens,
    victim_of_pressure,
    victim_of_unfairness,
)
from .prefill import PrefillRound

# A tenant is light if the decoding batch has at least this many rows for each of its running
# sequences. Decoding may skip a step so that a light tenant's prompts end sooner.
_LIGHT_TENANT_RATIO = 4


class Scheduler:
    """Keeps the waiting and the running requests, and plans each step.

    For each step, call `schedule`, then any `reserve_drafts`, and `advance` once the step is
    queued. A sequence that verified drafts also needs `advance_to`, when the step's result is
    known.
    """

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
        self.tiers = Tiers(self.cache)  # whoever builds the scheduler may replace this
        self.running: list[SequenceGroup] = []  # in the order in which they started
        self.waiting: list[SequenceGroup] = []  # oldest first
        self.decoding = DecodingBatch(capacity)
        self.sequence_budget = SequenceBudget(capacity)
        self.chunk_sizer = ChunkSizer(capacity.step_tokens)
        self.fair_queue = FairQueue(capacity.step_tokens, admission)
        self.mask_budget = MaskBudget()
        self.preemptions = 0
        self._arrivals = count()

    @property
    def idle(self) -> bool:
        return not self.running and not self.waiting

    @property
    def last_stage_is_busy(self) -> bool:
        """Whether a pipeline has steps in flight, behind which its drafting head would wait."""
        return False

    def add(self, seq_group: SequenceGroup) -> None:
        """Queue a request, which must have passed `Capacity.check`."""
        request, block_size = seq_group.request, self.capacity.block_size
        for sequence in seq_group.sequences:
            sequence.table = self.cache.table(request.tenant.id)
        self.cache.expect(seq_group, request, seq_group.prompt_hashes)
        first = seq_group.sequences[0]
        max_blocks = len(seq_group.reusable_hashes(block_size))
        blocks = self.tiers.expect(seq_group, request, first.table, first.hashes, max_blocks)
        seq_group.arrival = next(self._arrivals)
        seq_group.expected_tokens = blocks * block_size
        self.waiting.append(seq_group)
        self.mask_budget.add(seq_group)

    def remove(self, seq_group: SequenceGroup) -> None:
        """Forget a request that has finished or was cancelled, and free its blocks."""
        if seq_group.running:
            self._stop(seq_group)
        else:
            self.waiting.remove(seq_group)
        self._release(seq_group)
        self.tiers.forget(seq_group)
        self.cache.forget(seq_group)
        self.mask_budget.remove(seq_group)
        seq_group.sequences.clear()

    def schedule(self, rates: Rates = UNTIMED) -> StepPlan:
        """Plan the next step. Decoding sequences go first, and prompts share the rest."""
        self.tiers.poll()
        preemptions_before = self.preemptions
        step_tokens = self.capacity.step_tokens
        sitting_out = self._choose_rows(rates)
        rows = len(self.decoding)
        plan = StepPlan(step_tokens - rows, rows, sitting_out=sitting_out)
        self._reserve_decoding(plan)

        begun = []
        for seq_group in self._running_without_rows():
            if seq_group.is_prefilling():
                begun.append(seq_group)
            else:
                self._feed(seq_group, plan, step_tokens)
        begun = [each for each in begun if each.running]

        self.chunk_sizer.begin(rates, step_tokens - plan.budget)
        has_prompts = bool(begun or self.waiting)
        if has_prompts:
            admits = self.preemptions == preemptions_before
            self._schedule_prefills(PrefillRound(plan, begun, self.waiting, admits))
        self.chunk_sizer.end()
        self.fair_queue.charge_step(has_prompts)
        return plan

    def reserve_drafts(self, plan: StepPlan, sequence: Sequence, drafts: int) -> int:
        """Reserve KV for drafts after a sequence's last token, and return how many fit.

        Drafts never cause a preemption.
        """
        end, table = len(sequence.tokens), sequence.table
        drafts = table.reserve_log(min(drafts, plan.budget))
        if end + drafts > table.writable:
            if table.reserve(end, end + drafts, plan.copies):
                self.decoding.refresh(sequence)
            else:
                drafts = table.writable - end
        plan.budget -= drafts
        return drafts

    def advance(self, plan: StepPlan) -> None:
        """Count a queued step's tokens as computed. Whatever reads their KV runs after that step.

        The table of a sequence with drafts is not committed yet, as that would free their blocks.
        """
        drafts = plan.drafts
        for sequence in self.decoding.advance():
            if not drafts.get(sequence):
                self.advance_to(sequence, sequence.computed)
        self.decoding.drop_finishing()
        for sequence, num_tokens in zip(plan.sequences, plan.counts, strict=True):
            sequence.computed += num_tokens
            if not drafts.get(sequence):
                self.advance_to(sequence, sequence.computed)

    def advance_to(self, sequence: Sequence, computed: int) -> None:
        """Record that the first `computed` tokens, all of them committed, have valid KV.

        Full blocks enter the prefix cache, and the blocks of rejected drafts are freed.
        """
        sequence.computed = computed
        seq_group, table = sequence.seq_group, sequence.table
        has_spare_block = table.writable - computed >= self.capacity.block_size
        if computed >= table.commit_at or has_spare_block:
            table.commit(computed, seq_group.hasher.extend(sequence.hashes, sequence.tokens))
        self.decoding.refresh(sequence)
        if computed == seq_group.fork_at:
            self._fork_first_sequence(seq_group)

    def start_decoding(self, sample: Sample, result_index: int) -> None:
        """Give a sample a decoding row. Its next token is at that index of the last result."""
        sequence = sample.sequence
        if images := sequence.seq_group.images:
            # A row refers to no images, so release the last one's features.
            images.rows(sequence.computed, sequence.computed + 1)
        self.decoding.join(sample, result_index)

    def stop_decoding(self, seq_group: SequenceGroup) -> None:
        """Take a request's rows out of the decoding batch. It keeps its blocks."""
        for sequence in seq_group.sequences:
            self.decoding.leave(sequence)

    def branch(
        self, seq_group: SequenceGroup, pairs: list[tuple[Sequence, list[int]]]
    ) -> list[Sequence]:
        """Continue each parent sequence with its tokens, and return the request's new sequences.

        A parent that is named more than once is forked, and a sequence that is not named is freed.
        """
        children = []
        unnamed = dict.fromkeys(seq_group.sequences)
        for parent, _ in pairs:
            child = parent
            if parent not in unnamed:
                child = Sequence(seq_group, parent.tokens, parent.hashes[:])
                child.table = parent.table.fork()
                child.computed = parent.computed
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
        """Free a finished sequence, while its request's other sequences may go on."""
        self.decoding.leave(sequence)
        sequence.table.release()
        sequence.seq_group.sequences.remove(sequence)

    def load(self, rates: Rates, adapters: frozenset[bytes] = frozenset()) -> Load:
        """Return the queued and running work, as routers are told of it."""
        decoding = len(self.decoding)
        context_tokens = self.decoding.context_tokens
        prefills = [(each.expected_tokens, len(each.sequences[0].tokens)) for each in self.waiting]
        prefilling = [each.request for each in self.waiting]
        for seq_group in self._running_without_rows():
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
            prefill_pairs=sum(prefill_pairs(start, end) for start, end in prefills),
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

    # Running requests

    def _running_without_rows(self) -> list[SequenceGroup]:
        """Return the running requests that have a sequence outside the decoding batch."""
        if len(self.decoding) == self.sequence_budget.sequences:
            return []  # the usual case, which needs no look at each request
        return [each for each in self.running if not each.decoding]

    def _choose_rows(self, rates: Rates) -> frozenset[Sequence]:
        """Return the sequences that sit this step out. Each regains its row after its next step."""
        if not self.mask_budget:
            return frozenset()
        sequences = self.mask_budget.sitting_out(self.running, rates, self.decoding.context_tokens)
        for sequence in sequences:
            self.decoding.leave(sequence)
        return frozenset(sequences)

    def _reserve_decoding(self, plan: StepPlan) -> None:
        """Reserve each row's next KV slot. A row shares no unfilled block, so none is copied."""
        for sequence in self.decoding.lacking_blocks():
            while sequence.row is not None:  # it may be preempted itself
                if sequence.table.reserve(sequence.computed, sequence.computed + 1, []):
                    self.decoding.refresh(sequence)
                    break
                self._free_blocks(plan)

    def _feed(self, seq_group: SequenceGroup, plan: StepPlan, max_tokens: int) -> None:
        """Plan up to `max_tokens` of a running request, and preempt if blocks run out."""
        while seq_group.running and not plan.add(seq_group, max_tokens):
            self._free_blocks(plan)

    def _free_blocks(self, plan: StepPlan) -> None:
        if not self.tiers.release_blocks():
            self._preempt(victim_of_pressure(self.running), plan)

    def _preempt(self, seq_group: SequenceGroup, plan: StepPlan) -> None:
        plan.drop(seq_group)
        seq_group.expected_tokens = seq_group.sequences[0].computed
        seq_group.preempted_at = max(seq_group.preempted_at, seq_group.computed_tokens())
        self._stop(seq_group)
        self._release(seq_group)
        insort(self.waiting, seq_group, key=attrgetter("arrival"))
        self.preemptions += 1

    def _stop(self, seq_group: SequenceGroup) -> None:
        self.running.remove(seq_group)
        seq_group.running = False
        self.sequence_budget.give_back(seq_group.request.num_sequences)
        self.fair_queue.stopped(seq_group)

    def _release(self, seq_group: SequenceGroup) -> None:
        for sequence in seq_group.sequences:
            self.decoding.leave(sequence)
            sequence.table.release()
            sequence.computed = 0

    def _fork_first_sequence(self, seq_group: SequenceGroup) -> None:
        first, *others = seq_group.sequences
        for sequence in others:
            sequence.table = first.table.fork()
            sequence.computed = first.computed
        seq_group.fork_at = None

    # Prompts and admission

    def _schedule_prefills(self, prefills: PrefillRound) -> None:
        """Give the rest of the step to the prompts, in the fair queue's order.

        A request that a gate holds back lets later ones pass. One that does not fit ends admission
        for the step, or smaller ones would pass it forever. So does a preemption for blocks.
        """
        gates: list[Gate] = [
            AdapterGate(self.max_adapters, self.running),
            TierLoadGate(self.tiers),
            SharedPrefixGate(prefills.computing),
            ImageGate(),
        ]
        for seq_group in self.fair_queue.order(prefills.prompts):
            if seq_group in prefills.fed:
                continue
            if prefills.plan.image_put_off:
                break  # or later prompts could keep the steps too full for that image forever
            if not prefills.plan.budget or self._should_put_off(prefills, seq_group):
                break
            if seq_group.running:
                self._continue_prefill(prefills, seq_group, payer=seq_group)
            elif prefills.admits:
                self._try_to_admit(prefills, seq_group, gates)
            elif prefills.all_begun_are_fed():
                break
        if self._should_pause_decoding(prefills):
            for sequence in self.decoding.sequences[::-1]:
                self.decoding.leave(sequence)
            prefills.plan.decodes = 0

    def _continue_prefill(
        self, prefills: PrefillRound, seq_group: SequenceGroup, payer: SequenceGroup
    ) -> None:
        """Plan the next chunk of a running prompt, and charge it to the tenant of `payer`."""
        plan = prefills.plan
        start = seq_group.sequences[0].computed
        max_tokens = self.chunk_sizer.chunk(start, min(seq_group.unfed_tokens(), plan.budget))
        if not max_tokens:
            return
        preemptions_before = self.preemptions
        first_chunk = len(plan.counts)
        self._feed(seq_group, plan, max_tokens)
        if self.preemptions != preemptions_before:
            prefills.admits = False
            first_chunk = 0  # the victim's chunks have left the plan
        self._charge_prefill(prefills, seq_group, payer, first_chunk, max_tokens)

    def _try_to_admit(
        self, prefills: PrefillRound, seq_group: SequenceGroup, gates: list[Gate]
    ) -> None:
        plan = prefills.plan
        candidate = Candidate(seq_group, self.capacity.block_size)
        if all(gate.is_ready(candidate) for gate in gates):
            wanted_tokens = min(seq_group.unfed_tokens(), plan.budget)
            max_tokens = self.chunk_sizer.chunk(candidate.hit_tokens, wanted_tokens)
            prefills.admits = max_tokens > 0 and self._admit(prefills, candidate, max_tokens)
        elif leader := candidate.waits_for:
            # If request A needs a block that B is computing, A's share of the step goes to B.
            if leader.running and leader not in prefills.fed:
                self._continue_prefill(prefills, leader, payer=seq_group)
        elif candidate.needs_images:
            # Features take memory, so images are encoded only for a request that could start.
            if self._sequences_fit(prefills, seq_group) or self._unfair_victim(seq_group):
                plan.needs_images = plan.needs_images or seq_group
            else:
                prefills.admits = False

    def _admit(self, prefills: PrefillRound, candidate: Candidate, max_tokens: int) -> bool:
        """Start a request, if need be by preempting those of a tenant far over its fair share."""
        seq_group, plan = candidate.seq_group, prefills.plan
        while True:
            first_chunk = len(plan.counts)
            sequences_fit = self._sequences_fit(prefills, seq_group)
            if sequences_fit and self._start(prefills, candidate, max_tokens):
                break
            scarce = size_in_tokens if sequences_fit else size_in_sequences
            victim = self._unfair_victim(seq_group, scarce)
            if victim is None:
                return False
            self._preempt(victim, plan)
            # The blocks that were freed may let a load from a tier begin.
            if self.tiers.must_wait_for_load(seq_group, candidate.hashes, candidate.hit_blocks):
                return False
        prefills.add_admitted(seq_group)
        self._charge_prefill(prefills, seq_group, seq_group, first_chunk, max_tokens)
        return True

    def _start(self, prefills: PrefillRound, candidate: Candidate, max_tokens: int) -> bool:
        """Take the request's cache hit, plan its first chunk, and return whether that worked.

        All its tokens so far must fit in the cache, or it would soon be preempted.
        """
        seq_group, plan = candidate.seq_group, prefills.plan
        first = seq_group.sequences[0]
        first.table.adopt(candidate.hashes[: candidate.hit_blocks])
        first.computed = candidate.hit_tokens
        seq_group.fork_at = seq_group.shared_length() if len(seq_group.sequences) > 1 else None
        if first.computed == seq_group.fork_at:
            self._fork_first_sequence(seq_group)

        missing_blocks = seq_group.blocks_needed(self.capacity) - len(first.table)
        promised_blocks = self.tiers.reserved + prefills.owed_blocks(self.capacity)
        fits = missing_blocks <= self.pool.available - promised_blocks
        if not (fits and plan.add(seq_group, max_tokens)):
            if fits:
                plan.drop(seq_group)
            self._release(seq_group)
            return False

        if seq_group.cached_tokens is None:
            seq_group.cached_tokens = min(candidate.hit_tokens, len(seq_group.request.prompt))
            seq_group.admitted_at = monotonic()
            seq_group.load_s = self.tiers.loaded_s(seq_group)
        self.waiting.remove(seq_group)
        self.running.append(seq_group)
        seq_group.running = True
        self.sequence_budget.take(seq_group.request.num_sequences)
        self.fair_queue.started(seq_group)
        return True

    def _sequences_fit(self, prefills: PrefillRound, seq_group: SequenceGroup) -> bool:
        """Return whether the batch can take the request's sequences.

        A slow device takes only as many as it can decode well within the stall timeout.
        """
        if not self.sequence_budget.fits(seq_group.request.num_sequences):
            return False
        rows = len(self.decoding)
        context_tokens = self.decoding.context_tokens
        for joining in [*(each for each in prefills.begun if each.running), seq_group]:
            rows += joining.request.num_sequences
            context_tokens += joining.request.num_sequences * len(joining.sequences[0].tokens)
        return not self.running or self.chunk_sizer.can_decode(rows, context_tokens)

    def _unfair_victim(
        self, seq_group: SequenceGroup, size: Size = size_in_sequences
    ) -> SequenceGroup | None:
        tenants_ahead = self.fair_queue.ahead_of(seq_group)
        return victim_of_unfairness(seq_group, self.running, tenants_ahead, size)

    def _charge_prefill(
        self,
        prefills: PrefillRound,
        seq_group: SequenceGroup,
        payer: SequenceGroup,
        first_chunk: int,
        max_tokens: int,
    ) -> None:
        """Account for a prompt's chunks, which are in the plan from index `first_chunk` on."""
        plan = prefills.plan
        chunks = zip(plan.sequences[first_chunk:], plan.counts[first_chunk:], strict=True)
        tokens = sum([size for sequence, size in chunks if sequence.seq_group is seq_group])
        prefills.fed[seq_group] = seq_group.running and max_tokens >= seq_group.unfed_tokens()
        self.chunk_sizer.spend(seq_group.sequences[0].computed, tokens)
        self.fair_queue.charge_prefill(payer, tokens)

    def _should_put_off(self, prefills: PrefillRound, later: SequenceGroup) -> bool:
        """Return whether to end the step before `later`, so that short prompts answer sooner."""
        tokens = prefills.delaying_tokens(later, self.capacity.step_tokens)
        if tokens is None or not (prefills.admits or later.running):
            return False
        return self.chunk_sizer.leaves_out(min(tokens, prefills.plan.budget))

    def _should_pause_decoding(self, prefills: PrefillRound) -> bool:
        """Return whether all decoding rows should skip this step for a light tenant's prompts."""
        if not prefills.fed:
            return False
        rows = len(self.decoding)
        if _LIGHT_TENANT_RATIO * self.fair_queue.sequences_of(prefills.fed) > rows:
            return False
        return prefills.drains_its_tenants() and self.chunk_sizer.leaves_out(
            rows, self.decoding.context_tokens
        )

"""Lets each sequence's KV catch up with its tokens, under one token budget a step."""

from collections import deque
from dataclasses import dataclass, field
from time import monotonic

from ..cache.pool import BlockPool
from ..cache.table import BlockTable
from ..protocol.card import Capacity
from ..protocol.events import Load, Rates
from .sequence import Job, Sequence


@dataclass(slots=True)
class Plan:
    """Feed `counts[i]` tokens of `sequences[i]`, from its `computed` on, after the copies."""

    budget: int  # tokens that the step could still take
    sequences: list[Sequence] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)
    unready: Job | None = None  # the first that waits for the features of its media


class Scheduler:
    """A step is `schedule`, then any `make_room` for drafts, then `advance` for each sequence."""

    def __init__(self, capacity: Capacity, max_adapters: int = 0) -> None:
        self.capacity = capacity
        self.max_adapters = max_adapters
        self.pool = BlockPool(capacity.blocks, len(capacity.windows))
        self.running: list[Job] = []  # oldest first
        self.waiting: deque[Job] = deque()
        self.preemptions = 0

    @property
    def idle(self) -> bool:
        return not self.running and not self.waiting

    def add(self, job: Job) -> None:
        """The request must have passed `Capacity.check`."""
        for sequence in job.sequences:
            sequence.table = BlockTable(self.pool, self.capacity.block_size, self.capacity.windows)
        blocks = job.sequences[0].table.match(self._shareable_hashes(job))
        job.expected_tokens = blocks * self.capacity.block_size
        self.waiting.append(job)

    def remove(self, job: Job) -> None:
        (self.running if job in self.running else self.waiting).remove(job)
        self._release(job)
        job.sequences.clear()

    def branch(self, job: Job, pairs: list[tuple[Sequence, list[int]]]) -> list[Sequence]:
        """Continue each parent with its tokens. One named twice is forked; one not named, freed."""
        children, unnamed = [], dict.fromkeys(job.sequences)
        for parent, _ in pairs:
            child = parent
            if parent not in unnamed:
                child = Sequence(job, parent.tokens, parent.hashes[:])
                child.table, child.computed = parent.table.fork(), parent.computed
            unnamed.pop(parent, None)
            children.append(child)
        for sequence in unnamed:
            sequence.table.release()
        for child, (_, tokens) in zip(children, pairs, strict=True):
            child.tokens.extend(tokens)
        job.sequences = children[:]
        return children

    def free(self, sequence: Sequence) -> None:
        sequence.table.release()
        sequence.job.sequences.remove(sequence)

    def schedule(self) -> Plan:
        plan = Plan(self.capacity.step_tokens)
        preemptions = self.preemptions
        for job in self.running:  # preemption shortens this list from its end
            copied = len(plan.copies)
            while not self._plan(job, plan):
                if self._preempt_newest() is job:
                    del plan.copies[copied:]
                    break
        if self.waiting and self.preemptions == preemptions:
            self._admit(plan)
        return plan

    def make_room(self, plan: Plan, sequence: Sequence, drafts: int) -> int:
        """How many drafts fit after a sequence's last token. Drafts never displace anything."""
        end, table = len(sequence.tokens), sequence.table
        drafts = min(drafts, plan.budget)
        if end + drafts > table.writable and not table.reserve(end, end + drafts, plan.copies):
            drafts = table.writable - end
        plan.budget -= drafts
        return drafts

    def advance(self, sequence: Sequence, computed: int) -> None:
        """Record that the first `computed` tokens, all of them committed, have valid KV."""
        sequence.computed = computed
        job, table, size = sequence.job, sequence.table, self.capacity.block_size
        if computed // size > table.published or table.writable - computed >= size:
            table.commit(computed, job.hasher.extend(sequence.hashes, sequence.tokens))
        if computed == job.trunk:
            self._fork_trunk(job)

    def load(self, rates: Rates, adapters: frozenset[bytes] = frozenset()) -> Load:
        decoding = context_tokens = 0
        prefills = [(job.expected_tokens, len(job.sequences[0].tokens)) for job in self.waiting]
        prefilling = [job.request.id for job in self.waiting]
        for job in self.running:
            for sequence in job.sequences if job.trunk is None else job.sequences[:1]:
                length = len(sequence.tokens)
                if length - sequence.computed > 1:
                    prefills.append((sequence.computed, length))
                    prefilling.append(job.request.id)
                else:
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

    def _plan(self, job: Job, plan: Plan) -> bool:
        """Add what the budget allows of a job. If blocks run out, only its copies stay planned."""
        trunk, planned = job.trunk, len(plan.counts)
        for sequence in job.sequences if trunk is None else job.sequences[:1]:
            start, table = sequence.computed, sequence.table
            end = min(trunk or len(sequence.tokens), start + plan.budget)
            if end == start:
                continue
            if end > table.writable and not table.reserve(start, end, plan.copies):
                plan.budget += sum(plan.counts[planned:])
                del plan.sequences[planned:], plan.counts[planned:]
                return False
            plan.sequences.append(sequence)
            plan.counts.append(end - start)
            plan.budget -= end - start
        return True

    def _preempt_newest(self) -> Job:
        job = self.running.pop()
        job.expected_tokens = job.sequences[0].computed
        self._release(job)
        self.waiting.appendleft(job)
        self.preemptions += 1
        return job

    def _admit(self, plan: Plan) -> None:
        seats = self.capacity.sequences - sum(job.request.width for job in self.running)
        planned = zip(plan.sequences, plan.counts, strict=True)
        computing = {_next_hash(sequence) for sequence, count in planned if count > 1}
        deferred: list[Job] = []
        while self.waiting and plan.budget:
            job = self.waiting[0]
            if job.request.width > seats or not self._has_adapter_slot(job):
                break
            hashes = self._shareable_hashes(job)
            count = job.sequences[0].table.match(hashes)
            if count < len(hashes) and hashes[count] in computing:
                # This step computes its next block for another request. Wait, and reuse that.
                deferred.append(self.waiting.popleft())
            elif job.features and not job.features.ready(count * self.capacity.block_size):
                plan.unready = plan.unready or job
                deferred.append(self.waiting.popleft())
            elif self._start(job, hashes[:count], plan):
                self.running.append(self.waiting.popleft())
                seats -= job.request.width
                computing.add(_next_hash(job.sequences[0]))
            else:
                break
        self.waiting.extendleft(reversed(deferred))

    def _start(self, job: Job, hit: list[bytes], plan: Plan) -> bool:
        """Run a job only if all its tokens so far fit: a lone first chunk would be preempted."""
        first, prompt_tokens = job.sequences[0], len(job.request.prompt)
        new_tokens = max(len(sequence.tokens) for sequence in job.sequences) - prompt_tokens
        needed = self.capacity.blocks_needed(prompt_tokens, new_tokens, len(job.sequences))
        first.table.adopt(hit)
        first.computed = cached = len(hit) * self.capacity.block_size
        job.trunk = job.shared_length() if len(job.sequences) > 1 else None
        if cached == job.trunk:
            self._fork_trunk(job)
        if needed - len(first.table) > self.pool.available or not self._plan(job, plan):
            self._release(job)
            return False
        if job.cached_tokens is None:
            job.cached_tokens, job.admitted_at = min(cached, prompt_tokens), monotonic()
        return True

    def _shareable_hashes(self, job: Job) -> list[bytes]:
        first, tokens = job.sequences[0], job.shared_length()
        if job.reusable_tokens is not None:
            tokens = min(tokens, job.reusable_tokens)
        return job.hasher.extend(first.hashes, first.tokens)[: tokens // self.capacity.block_size]

    def _has_adapter_slot(self, job: Job) -> bool:
        if job.request.adapter is None:
            return True
        adapters = {j.request.adapter.digest for j in (*self.running, job) if j.request.adapter}
        return len(adapters) <= self.max_adapters

    def _fork_trunk(self, job: Job) -> None:
        first, *others = job.sequences
        for sequence in others:
            sequence.table, sequence.computed = first.table.fork(), first.computed
        job.trunk = None

    def _release(self, job: Job) -> None:
        for sequence in job.sequences:
            sequence.table.release()
            sequence.computed = 0


def _next_hash(sequence: Sequence) -> bytes | None:
    at = sequence.table.published
    return sequence.hashes[at] if at < len(sequence.hashes) else None

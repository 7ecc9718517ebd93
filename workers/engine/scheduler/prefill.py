"""Gives what decoding leaves of one step to the prompts, waiting or begun, in their fair order."""

from collections import Counter
from functools import cached_property
from operator import attrgetter
from typing import TYPE_CHECKING

from ..sequence import SequenceGroup
from .adapter_slots import AdapterSlots
from .plan import StepPlan
from .preemption import Size, in_slots, in_tokens, victim_of_unfairness

if TYPE_CHECKING:
    from .scheduler import Scheduler

_LIGHT = 4  # a tenant with at most this part of the decoding rows may make them sit a step out


class PrefillRound:
    """A request that waits for something of its own steps aside.

    One that lacks room or blocks ends admission for the step, or smaller ones would pass it
    forever. So does a preemption for blocks.
    """

    def __init__(
        self, scheduler: "Scheduler", plan: StepPlan, begun: list[SequenceGroup], admits: bool
    ) -> None:
        self._scheduler, self._plan, self._pace = scheduler, plan, scheduler.pace
        self._prompts = sorted([*begun, *scheduler.waiting], key=attrgetter("arrival"))
        self._begun, self._admits = begun, admits
        self._computing = {_next_hash(each): each for each in begun}
        self._fed: dict[SequenceGroup, bool] = {}  # and whether to its end

    def run(self) -> None:
        for seq_group in self._scheduler.shares.order(self._prompts):
            if seq_group in self._fed:
                continue
            if not self._plan.budget or self._would_hold_up(seq_group):
                break
            if seq_group.running:
                self._continue(seq_group, seq_group)
            elif self._admits:
                self._admit(seq_group)
            elif all(each in self._fed or not each.running for each in self._begun):
                break
        self._pause_decoding()

    def _continue(self, seq_group: SequenceGroup, payer: SequenceGroup) -> None:
        scheduler, start = self._scheduler, seq_group.sequences[0].computed
        preemptions, planned = scheduler.preemptions, len(self._plan.counts)
        if tokens := self._pace.chunk(start, min(seq_group.unfed_tokens(), self._plan.budget)):
            scheduler.feed(seq_group, self._plan, tokens)
            if scheduler.preemptions != preemptions:
                self._admits, planned = False, 0
            self._account(seq_group, payer, planned, tokens)

    def _admit(self, seq_group: SequenceGroup) -> None:
        scheduler, size = self._scheduler, self._scheduler.capacity.block_size
        if not self._adapter_slots.claim(seq_group.adapter):
            return
        hashes, table = scheduler.shareable_hashes(seq_group), seq_group.sequences[0].table
        hits = table.match(hashes)
        if scheduler.tiers.holds_back(seq_group, hashes, hits):
            return
        seq_group.expected_tokens = scheduler.tiers.expected_blocks(seq_group, hits) * size
        if table.awaits(missing := hashes[hits:], self._computing):
            leader = next(self._computing[each] for each in missing if each in self._computing)
            if leader.running and leader not in self._fed:  # it gets this one's turn
                self._continue(leader, seq_group)
            return
        if seq_group.images and not seq_group.images.ready(hits * size):
            if self._has_slots(seq_group) or self._victim(seq_group):
                self._plan.needs_images = self._plan.needs_images or seq_group
            else:
                self._admits = False
            return
        tokens = self._pace.chunk(hits * size, min(seq_group.unfed_tokens(), self._plan.budget))
        self._admits = tokens > 0 and self._start(seq_group, hashes[:hits], tokens)

    def _start(self, seq_group: SequenceGroup, hit: list[bytes], tokens: int) -> bool:
        """If need be, in the place of requests of a tenant that is far over its share."""
        scheduler, plan = self._scheduler, self._plan
        while True:
            planned, has_slots = len(plan.counts), self._has_slots(seq_group)
            if has_slots and scheduler.start(seq_group, hit, plan, tokens, self._owed_blocks()):
                break
            if not (victim := self._victim(seq_group, in_tokens if has_slots else in_slots)):
                return False
            scheduler.preempt(victim, plan)
            if scheduler.tiers.holds_back(
                seq_group, scheduler.shareable_hashes(seq_group), len(hit)
            ):
                return False
        self._begun.append(seq_group)
        self._computing[_next_hash(seq_group)] = seq_group
        self._account(seq_group, seq_group, planned, tokens)
        return True

    def _has_slots(self, seq_group: SequenceGroup) -> bool:
        """A slow device has fewer: only as many as it can decode well within the stall limit."""
        scheduler = self._scheduler
        if not scheduler.room.fits(in_slots(seq_group)):
            return False
        rows, context_tokens = len(scheduler.decoding), scheduler.decoding.context_tokens
        for each in [*filter(attrgetter("running"), self._begun), seq_group]:
            rows += in_slots(each)
            context_tokens += in_slots(each) * len(each.sequences[0].tokens)
        return not scheduler.running or self._pace.can_decode(rows, context_tokens)

    def _victim(self, seq_group: SequenceGroup, size: Size = in_slots) -> SequenceGroup | None:
        ahead = self._scheduler.shares.ahead_of(seq_group)
        return victim_of_unfairness(seq_group, self._scheduler.running, ahead, size)

    def _account(
        self, seq_group: SequenceGroup, payer: SequenceGroup, planned: int, offered: int
    ) -> None:
        """Its spans are among the plan's from number `planned` on."""
        spans = zip(self._plan.sequences[planned:], self._plan.counts[planned:], strict=True)
        tokens = sum([count for sequence, count in spans if sequence.seq_group is seq_group])
        self._fed[seq_group] = seq_group.running and offered >= seq_group.unfed_tokens()
        self._pace.spend(seq_group.sequences[0].computed, tokens)
        self._scheduler.shares.charge_prefill(payer, tokens)

    def _owed_blocks(self) -> int:
        """What the prompts that have begun will still take."""
        capacity = self._scheduler.capacity
        return sum(
            max(0, each.blocks_needed(capacity) - len(each.sequences[0].table))
            for each in self._begun
            if each.running and not self._fed.get(each)
        )

    def _would_hold_up(self, later: SequenceGroup) -> bool:
        """Whether prompts that end in this step should be spared a long one, or another's queue."""
        if not self._fed or not all(self._fed.values()):
            return False
        tokens, step_tokens = later.unfed_tokens(), self._scheduler.capacity.step_tokens
        if tokens <= step_tokens:
            if not self._ends_its_tenants_prompts():
                return False
            if self._prompts_of[later.request.tenant.id] > 1:
                tokens = sum(
                    each.unfed_tokens()
                    for each in self._prompts
                    if each.request.tenant.id == later.request.tenant.id
                )
        return (self._admits or later.running) and self._pace.leaves_out(
            min(tokens, self._plan.budget)
        )

    def _pause_decoding(self) -> None:
        """A light tenant's prompts need not wait for a heavy one's rows, which rejoin later."""
        decoding, shares = self._scheduler.decoding, self._scheduler.shares
        if not self._fed or _LIGHT * shares.sequences_of(self._fed) > len(decoding):
            return
        rows = len(decoding), decoding.context_tokens
        if self._ends_its_tenants_prompts() and self._pace.leaves_out(*rows):
            for sequence in decoding.sequences[::-1]:
                decoding.leave(sequence)
            self._plan.decodes = 0

    def _ends_its_tenants_prompts(self) -> bool:
        tenants = {each.request.tenant.id for each in self._fed}
        return sum(self._fed.values()) == sum([self._prompts_of[name] for name in tenants])

    @cached_property
    def _prompts_of(self) -> Counter[str]:
        return Counter([each.request.tenant.id for each in self._prompts])

    @cached_property
    def _adapter_slots(self) -> AdapterSlots:
        scheduler = self._scheduler
        running = scheduler.running if scheduler.max_adapters else ()
        return AdapterSlots(scheduler.max_adapters, [each.adapter for each in running])


def _next_hash(seq_group: SequenceGroup) -> bytes | None:
    first = seq_group.sequences[0]
    at = first.table.published
    return first.hashes[at] if at < len(first.hashes) else None

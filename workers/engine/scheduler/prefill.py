"""Keeps track of the prompts that one step has planned, while the scheduler goes through them."""

from collections import Counter
from functools import cached_property
from operator import attrgetter

from ...common.protocol.worker_info import Capacity
from ..sequence import SequenceGroup
from .plan import StepPlan


class PrefillRound:
    """The prompts, waiting or begun, that compete for what decoding leaves of one step."""

    def __init__(
        self, plan: StepPlan, begun: list[SequenceGroup], waiting: list[SequenceGroup], admits: bool
    ) -> None:
        self.plan = plan
        self.prompts = sorted([*begun, *waiting], key=attrgetter("arrival"))
        self.begun = begun  # the admitted prompts; some may have been preempted since
        self.admits = admits  # whether a waiting request may still start in this step
        self.computing = {_next_block_hash(each): each for each in begun}
        self.fed: dict[SequenceGroup, bool] = {}  # the prompts in the plan, and if each ends in it

    def add_admitted(self, seq_group: SequenceGroup) -> None:
        self.begun.append(seq_group)
        self.computing[_next_block_hash(seq_group)] = seq_group

    def all_begun_are_fed(self) -> bool:
        return all(each in self.fed or not each.running for each in self.begun)

    def owed_blocks(self, capacity: Capacity) -> int:
        """Return how many more blocks the begun prompts will take in later steps."""
        return sum(
            max(0, each.blocks_needed(capacity) - len(each.sequences[0].table))
            for each in self.begun
            if each.running and not self.fed.get(each)
        )

    def drains_its_tenants(self) -> bool:
        """Return whether the tenants with a prompt in the plan have none left after this step."""
        tenants = {each.request.tenant.id for each in self.fed}
        ending = sum(self.fed.values())
        return ending == sum([self._prompts_by_tenant[tenant] for tenant in tenants])

    def delaying_tokens(self, later: SequenceGroup, step_tokens: int) -> int | None:
        """Return by how many tokens `later` would delay the first tokens of the planned prompts.

        The scheduler uses this to end a step early. It may do so only if every planned prompt ends
        in this step, and either `later` is longer than a step or those prompts' tenants have no
        others. In all other cases, return None.
        """
        if not self.fed or not all(self.fed.values()):
            return None
        tokens = later.unfed_tokens()
        if tokens > step_tokens:
            return tokens
        if not self.drains_its_tenants():
            return None
        tenant = later.request.tenant.id
        if self._prompts_by_tenant[tenant] == 1:
            return tokens
        return sum(each.unfed_tokens() for each in self.prompts if each.request.tenant.id == tenant)

    @cached_property
    def _prompts_by_tenant(self) -> Counter[str]:
        return Counter([each.request.tenant.id for each in self.prompts])


def _next_block_hash(seq_group: SequenceGroup) -> bytes | None:
    """Return the hash of the first block that a running prompt has not published yet."""
    first = seq_group.sequences[0]
    index = first.table.published
    return first.hashes[index] if index < len(first.hashes) else None

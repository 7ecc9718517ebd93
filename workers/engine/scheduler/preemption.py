"""Which running request gives way. Each function takes them in the order in which they started."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

from ..sequence import SequenceGroup

Size = Callable[[SequenceGroup], int]  # of a request, in whatever has run short


def in_slots(seq_group: SequenceGroup) -> int:
    return seq_group.request.num_sequences


def in_tokens(seq_group: SequenceGroup) -> int:
    prompt = len(seq_group.request.prompt)
    return prompt + sum([len(each.tokens) - prompt for each in seq_group.sequences])


def victim_of_pressure(running: Sequence[SequenceGroup]) -> SequenceGroup:
    """The blocks have run out: the least urgent request of the tenant that holds the most.

    The first to start stays, so one always finishes.
    """
    return _least_urgent(running[1:] or running, _holdings(running, in_tokens))


def victim_of_unfairness(
    waiting: SequenceGroup, running: Sequence[SequenceGroup], tenants: Collection[str], size: Size
) -> SequenceGroup | None:
    """A request of one of `tenants`, if that holds over twice what the waiting one's tenant does.

    None gives way again before it has got further than the last time, so each of them finishes.
    """
    if not tenants:
        return None
    block_map, tenant = _holdings(running, size), waiting.request.tenant
    enough = 2 * block_map[tenant.id] + size(waiting) / tenant.weight
    greedy = {name for name in tenants if block_map[name] > enough}
    candidates = [
        each
        for each in (running if greedy else ())
        if each.request.tenant.id in greedy and each.computed_tokens() > each.preempted_at
    ]
    return _least_urgent(candidates, block_map) if candidates else None


def _least_urgent(
    candidates: Sequence[SequenceGroup], block_map: dict[str, float]
) -> SequenceGroup:
    return max(
        reversed(candidates),
        key=lambda each: (block_map[each.request.tenant.id], each.request.priority),
    )


def _holdings(seq_groups: Iterable[SequenceGroup], size: Size) -> dict[str, float]:
    """Of each tenant, over its weight."""
    block_map: dict[str, float] = defaultdict(float)
    for seq_group in seq_groups:
        tenant = seq_group.request.tenant
        block_map[tenant.id] += size(seq_group) / tenant.weight
    return block_map

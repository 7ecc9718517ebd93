"""Chooses the request to preempt. Each function takes the running requests, oldest first."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from ...common.fairness import usage_per_weight
from ..sequence import SequenceGroup

Size = Callable[[SequenceGroup], int]  # measures a request in whatever has run short


def size_in_sequences(seq_group: SequenceGroup) -> int:
    return seq_group.request.num_sequences


def size_in_tokens(seq_group: SequenceGroup) -> int:
    prompt_length = len(seq_group.request.prompt)
    return prompt_length + sum([len(each.tokens) - prompt_length for each in seq_group.sequences])


def victim_of_pressure(running: Sequence[SequenceGroup]) -> SequenceGroup:
    """Return the request to preempt when blocks have run out.

    It is the least urgent request of the tenant that holds the most. The oldest running request
    is spared while there is another, so one request always finishes.
    """
    return _least_urgent(running[1:] or running, _usage_by_tenant(running, size_in_tokens))


def victim_of_unfairness(
    waiting: SequenceGroup, running: Sequence[SequenceGroup], tenants: Collection[str], size: Size
) -> SequenceGroup | None:
    """Return a request of one of `tenants` to preempt for the waiting one, if there is any.

    Its tenant must hold over twice what the waiting request's tenant does. No request is preempted
    again before it has got further than the last time, so each of them finishes.
    """
    if not tenants:
        return None
    usage = _usage_by_tenant(running, size)
    tenant = waiting.request.tenant
    threshold = 2 * usage[tenant.id] + size(waiting) / tenant.weight
    over_threshold = {name for name in tenants if usage[name] > threshold}
    if not over_threshold:
        return None
    candidates = [
        each
        for each in running
        if each.request.tenant.id in over_threshold and each.computed_tokens() > each.preempted_at
    ]
    return _least_urgent(candidates, usage) if candidates else None


def _least_urgent(candidates: Sequence[SequenceGroup], usage: Mapping[str, float]) -> SequenceGroup:
    """Choose by the tenant's usage, then by priority, and then the one that started last."""
    return max(
        reversed(candidates),
        key=lambda each: (usage[each.request.tenant.id], each.request.priority),
    )


def _usage_by_tenant(seq_groups: Iterable[SequenceGroup], size: Size) -> Mapping[str, float]:
    return usage_per_weight((each.request.tenant, size(each)) for each in seq_groups)

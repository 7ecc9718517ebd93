"""Orders one worker's prompts so that tenants share the worker in proportion to their weights.

A tenant's service is the tokens computed for it, divided by its weight, and the tenant with the
least goes next. This is the Virtual Token Counter (VTC) algorithm. As in Deficit Longest Prefix
Match (DLPM), only uncached tokens count, and the admission policy orders each tenant's own prompts,
so fairness does not cost a tenant its cache locality.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from heapq import heapify, heappop, heappush

from ...common.fairness import OUTPUT_COST, ServiceAccount
from ..sequence import SequenceGroup
from .admission import AdmissionPolicy

# A tenant that asks for less than its share saves up at most this many full steps of service.
_CREDIT_STEPS = 2
# A tenant that comes back after a pause still owes at most this many full steps of service.
_DEBT_STEPS = 8
# However short they are, this many prompts that overtake an older one count as a full step.
_OVERTAKERS_PER_STEP = 16


@dataclass(slots=True, eq=False)
class _Account(ServiceAccount):
    """A tenant's service counter, and what the queue knows of that tenant's requests."""

    service: float = float("-inf")  # `FairQueue._open` raises it to near the other tenants'
    sequences: int = 0  # how many the tenant has running
    # During one call of `order`: the oldest of the tenant's prompts with the most urgent priority.
    oldest: SequenceGroup | None = None


class FairQueue:
    """Counts the service that each tenant receives, and chooses whose prompt is computed next."""

    def __init__(self, step_tokens: int, policy: AdmissionPolicy) -> None:
        self._step_tokens = step_tokens
        self._policy = policy
        self._accounts: defaultdict[str, _Account] = defaultdict(_Account)
        self._backlogged: set[str] = set()  # the tenants that had a prompt at the last step
        self._virtual_time = 0.0  # the service against which a new tenant is measured

    def started(self, seq_group: SequenceGroup) -> None:
        """Record that a request has joined the running batch."""
        self._account(seq_group).sequences += seq_group.request.num_sequences

    def stopped(self, seq_group: SequenceGroup) -> None:
        """Record that a request has left the running batch."""
        self._account(seq_group).sequences -= seq_group.request.num_sequences

    def charge_step(self, contended: bool) -> None:
        """Charge every tenant for one step of its running sequences.

        `contended` says whether any prompt is unfinished. Service that keeps no prompt waiting
        leaves no debt.
        """
        accounts = self._accounts
        for account in accounts.values():
            account.charge(OUTPUT_COST * account.sequences)
        if contended:
            least_service = min([accounts[tenant].service for tenant in self._backlogged])
            self._virtual_time = max(self._virtual_time, least_service)
        elif accounts:
            most_service = max([account.service for account in accounts.values()])
            self._virtual_time = max(self._virtual_time, most_service)
            self._backlogged.clear()
            idle = [tenant for tenant, account in accounts.items() if not account.sequences]
            for tenant in idle:
                del accounts[tenant]

    def charge_prefill(self, seq_group: SequenceGroup, tokens: int) -> None:
        """Charge a request's tenant for a chunk of a prompt.

        This also counts how far the tenant's oldest prompt has been overtaken, which the admission
        policy reads so that short prompts cannot starve a long one.
        """
        account = self._account(seq_group)
        self._virtual_time = max(self._virtual_time, account.service)
        account.charge(tokens)
        if account.oldest is seq_group:
            seq_group.passed_tokens = max(0, seq_group.passed_tokens - tokens)
        elif account.oldest:
            account.oldest.passed_tokens += max(tokens, self._step_tokens // _OVERTAKERS_PER_STEP)

    def order(self, prefills: Iterable[SequenceGroup]) -> Iterator[SequenceGroup]:
        """Yield the unfinished prompts, which are given oldest first, in their fair order.

        The order is lazy: what the caller charges for one prompt decides whose prompt is next.
        """
        queues: defaultdict[str, list[SequenceGroup]] = defaultdict(list)
        for seq_group in prefills:
            queues[seq_group.request.tenant.id].append(seq_group)
        heap = []  # of (service, a rank that breaks ties by age, the tenant's remaining prompts)
        for rank, (tenant, queue) in enumerate(queues.items()):
            account = self._open(tenant, queue)
            heap.append((account.service, rank, iter(self._policy(queue, self._step_tokens))))
        self._backlogged = set(queues)
        heapify(heap)
        while heap:
            _, rank, remaining = heappop(heap)
            if chosen := next(remaining, None):
                yield chosen
                account = self._account(chosen)
                if account.oldest is chosen:  # it has had its turn, so nothing overtakes it now
                    account.oldest = None
                heappush(heap, (account.service, rank, remaining))

    def ahead_of(self, seq_group: SequenceGroup) -> set[str]:
        """Return the running tenants that have had a full step more service than this request's."""
        account = self._account(seq_group)
        threshold = account.service + account.service_for(self._step_tokens)
        return {
            tenant
            for tenant, other in self._accounts.items()
            if other.sequences and other.service >= threshold
        }

    def sequences_of(self, seq_groups: Iterable[SequenceGroup]) -> int:
        """Return how many sequences the tenants of these requests have running in all."""
        tenants = {seq_group.request.tenant.id for seq_group in seq_groups}
        return sum([self._accounts[tenant].sequences for tenant in tenants])

    def _account(self, seq_group: SequenceGroup) -> _Account:
        return self._accounts[seq_group.request.tenant.id]

    def _open(self, tenant: str, queue: list[SequenceGroup]) -> _Account:
        """Prepare a tenant's account for one step, and bound its credit and its debt."""
        account = self._accounts[tenant]
        account.weight = queue[-1].request.tenant.weight
        account.oldest = min(queue, key=lambda seq_group: seq_group.request.priority)
        step_service = account.service_for(self._step_tokens)
        account.service = max(account.service, self._virtual_time - _CREDIT_STEPS * step_service)
        if tenant not in self._backlogged:
            account.service = min(account.service, self._virtual_time + _DEBT_STEPS * step_service)
        return account

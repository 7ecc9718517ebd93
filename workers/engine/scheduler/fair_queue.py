"""Fair shares of one worker: the tenant that has had the least service for its weight goes next.

These are the virtual token counters of VTC. As in DLPM, only uncached tokens count, and the
admission policy orders each tenant's own prompts, so a share keeps its cache locality.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from heapq import heapify, heappop, heappush

from ...common.protocol.events import OUTPUT_COST
from ..sequence import SequenceGroup
from .admission import AdmissionPolicy

_CREDIT_STEPS = 2  # the most that a tenant saves up by asking for less than its share
_DEBT_STEPS = 8  # the most that one still owes when it comes back
_PASSES = 16  # however short they are, this many requests count as a step's worth


@dataclass(slots=True)
class _Account:
    weight: float = 1.0
    service: float = float("-inf")  # in tokens, over the weight
    sequences: int = 0  # running
    oldest: SequenceGroup | None = None  # of its most urgent prefills, during one `order`


class FairQueue:
    def __init__(self, step_tokens: int, policy: AdmissionPolicy) -> None:
        self._step_tokens, self._policy = step_tokens, policy
        self._accounts: defaultdict[str, _Account] = defaultdict(_Account)
        self._backlogged: set[str] = set()  # those that had a prefill at the last step
        self._level = 0.0  # the service that a newcomer is measured against

    def started(self, seq_group: SequenceGroup) -> None:
        self._account(seq_group).sequences += seq_group.request.num_sequences

    def stopped(self, seq_group: SequenceGroup) -> None:
        self._account(seq_group).sequences -= seq_group.request.num_sequences

    def charge_step(self, contended: bool) -> None:
        """Service that keeps no prompt waiting leaves no debt."""
        accounts = self._accounts
        for account in accounts.values():
            account.service += OUTPUT_COST * account.sequences / account.weight
        if contended:
            self._level = max(self._level, min(accounts[each].service for each in self._backlogged))
        elif accounts:
            self._level = max(self._level, *(each.service for each in accounts.values()))
            self._backlogged.clear()
            for name in [name for name, each in accounts.items() if not each.sequences]:
                del accounts[name]

    def charge_prefill(self, seq_group: SequenceGroup, tokens: int) -> None:
        account = self._account(seq_group)
        self._level = max(self._level, account.service)
        account.service += tokens / account.weight
        if account.oldest is seq_group:
            seq_group.passed_tokens = max(0, seq_group.passed_tokens - tokens)
        elif account.oldest:
            account.oldest.passed_tokens += max(tokens, self._step_tokens // _PASSES)

    def order(self, prefills: Iterable[SequenceGroup]) -> Iterator[SequenceGroup]:
        """Takes them oldest first. It is lazy: what one is charged decides whose is next."""
        queues: defaultdict[str, list[SequenceGroup]] = defaultdict(list)
        for seq_group in prefills:
            queues[seq_group.request.tenant.id].append(seq_group)
        turns = []
        for at, (name, queue) in enumerate(queues.items()):
            account = self._open(name, queue)
            turns.append((account.service, at, iter(self._policy(queue, self._step_tokens))))
        self._backlogged = set(queues)
        heapify(turns)
        while turns:
            _, at, own = heappop(turns)
            if following := next(own, None):
                yield following
                account = self._account(following)
                if account.oldest is following:  # it has had its turn, so none passes it now
                    account.oldest = None
                heappush(turns, (account.service, at, own))

    def ahead_of(self, seq_group: SequenceGroup) -> set[str]:
        """The running tenants that have had a step more of service than this request's."""
        own = self._account(seq_group)
        least = own.service + self._step_tokens / own.weight
        accounts = self._accounts.items()
        return {name for name, each in accounts if each.sequences and each.service >= least}

    def sequences_of(self, seq_groups: Iterable[SequenceGroup]) -> int:
        """How many their tenants have running."""
        tenants = {each.request.tenant.id for each in seq_groups}
        return sum([self._accounts[name].sequences for name in tenants])

    def _account(self, seq_group: SequenceGroup) -> _Account:
        return self._accounts[seq_group.request.tenant.id]

    def _open(self, name: str, queue: list[SequenceGroup]) -> _Account:
        account = self._accounts[name]
        account.weight = queue[-1].request.tenant.weight
        account.oldest = min(queue, key=lambda each: each.request.priority)
        step = self._step_tokens / account.weight
        account.service = max(account.service, self._level - _CREDIT_STEPS * step)
        if name not in self._backlogged:
            account.service = min(account.service, self._level + _DEBT_STEPS * step)
        return account

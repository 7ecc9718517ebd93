"""Limits the time that each tenant's grammar masks may add to a step.

Masks are computed on the engine's thread, so every request waits for them. Each tenant has a token
bucket of seconds, and sequences whose masks it cannot pay for sit the step out. That changes when
their tokens are sampled, and never which.
"""

from collections import Counter
from dataclasses import dataclass, field

from ...common.protocol.events import Rates
from ..sequence import Sequence, SequenceGroup

_FREE_S = 0.00025  # for each mask. Those of usual JSON schemas take a tenth of this on average.
_SHARE = 0.5  # of the model's time for a step of all running sequences, split among the tenants
_BURST_S = 0.05  # the most credit that a tenant saves up
_MEMORY = 0.75  # a slow mask's weight in the estimate, after each faster one
_MASKS_WITH_DRAFTS = 8  # a tenant needs credit for this many masks a sequence to verify drafts
# A tenant that is alone is limited only so that another's next request is not kept waiting. Its
# steps may be so long that the fixed cost of the extra ones hardly counts.
_ALONE_STEPS, _ALONE_S = 20, 0.1


@dataclass(slots=True)
class _Account:
    credit_s: float = _BURST_S  # negative after masks that took longer than expected
    may_draft: bool = True
    masks: int = 0  # computed so far
    requests: dict[SequenceGroup, None] = field(default_factory=dict)  # that have a grammar


class MaskMeter:
    """One sequence's use of its grammar. It charges nobody until the request is scheduled."""

    __slots__ = ("account", "expected_s", "turn")

    def __init__(self, expected_s: float = 0.0) -> None:
        self.account = _Account()
        self.expected_s = expected_s  # for its next mask
        self.turn = 0  # the sequence with the lowest has waited longest

    @property
    def excess_s(self) -> float:
        return max(0.0, self.expected_s - _FREE_S)

    def charge(self, seconds: float) -> None:
        self.account.credit_s -= seconds

    def charge_mask(self, seconds: float) -> None:
        account = self.account
        account.credit_s += _FREE_S - seconds
        account.masks += 1
        self.turn = account.masks
        self.expected_s = max(seconds, _MEMORY * self.expected_s)


class MaskBudget:
    def __init__(self) -> None:
        self._accounts: dict[str, _Account] = {}  # a debt outlives its requests
        self._requests: Counter[str] = Counter()  # by tenant, with a grammar or without

    def __bool__(self) -> bool:
        return bool(self._accounts)

    def add(self, seq_group: SequenceGroup) -> None:
        tenant = seq_group.request.tenant.id
        self._requests[tenant] += 1
        for sequence in seq_group.sequences:
            if meter := sequence.mask_meter:
                meter.account = self._accounts.setdefault(tenant, _Account())
                meter.account.requests[seq_group] = None
                meter.turn = meter.account.masks

    def remove(self, seq_group: SequenceGroup) -> None:
        tenant = seq_group.request.tenant.id
        self._requests[tenant] -= 1
        if not self._requests[tenant]:
            del self._requests[tenant]
        if account := self._accounts.get(tenant):
            account.requests.pop(seq_group, None)

    def sitting_out(
        self, running: list[SequenceGroup], rates: Rates, context_tokens: int
    ) -> list[Sequence]:
        """Give the tenants this step's credit, and return the sequences that it does not cover."""
        sequences = sum([len(each.sequences) for each in running])
        model_s = rates.step_s + sequences * rates.token_s + context_tokens * rates.context_s
        meters = {tenant: _running_meters(each) for tenant, each in self._accounts.items()}
        wanted_s = {tenant: sum([each.excess_s for each in own]) for tenant, own in meters.items()}
        self._earn(_SHARE * model_s, wanted_s)
        if len(self._requests) == 1:
            if account := self._accounts.get(next(iter(self._requests))):
                account.credit_s = max(_ALONE_S, _ALONE_STEPS * rates.step_s) + model_s
        elif sequences == sum(map(len, meters.values())):
            self._skip_idle_steps([self._accounts[name] for name, own in meters.items() if own])

        left_out = []
        for tenant, account in list(self._accounts.items()):
            account.may_draft = _MASKS_WITH_DRAFTS * wanted_s[tenant] < account.credit_s
            if wanted_s[tenant] >= account.credit_s:
                left_out += _beyond_credit(account)
            elif not account.requests and account.credit_s >= _BURST_S:
                del self._accounts[tenant]
        return left_out

    def _earn(self, seconds: float, wanted_s: dict[str, float]) -> None:
        accounts = self._accounts
        in_need = sum([wanted_s[name] > 0 or each.credit_s < 0 for name, each in accounts.items()])
        share_s = seconds / max(1, in_need)
        for account in accounts.values():
            account.credit_s = min(account.credit_s + share_s, max(_BURST_S, share_s))

    @staticmethod
    def _skip_idle_steps(accounts: list[_Account]) -> None:
        """If all running sequences are in debt, none gains by waiting, so forgive them equally."""
        if (most_s := max([each.credit_s for each in accounts], default=1.0)) <= 0:
            for account in accounts:
                account.credit_s += _BURST_S - most_s


def _running_meters(account: _Account) -> list[MaskMeter]:
    return [
        sequence.mask_meter
        for seq_group in account.requests
        if seq_group.running
        for sequence in seq_group.sequences
        if sequence.mask_meter
    ]


def _beyond_credit(account: _Account) -> list[Sequence]:
    """The tenant's decoding sequences take turns. The last one to run may overdraw the credit."""
    decoding = [
        (sequence.mask_meter, sequence)
        for seq_group in account.requests
        if seq_group.running and not seq_group.is_prefilling()
        for sequence in seq_group.sequences
        # One that has neither a row nor a token to feed is still waiting for its last draw.
        if sequence.mask_meter
        and (sequence.row is not None or sequence.computed < len(sequence.tokens))
    ]
    decoding.sort(key=lambda pair: pair[0].turn)
    credit_s = account.credit_s
    for at, (meter, _) in enumerate(decoding):
        if credit_s <= 0:
            return [sequence for _, sequence in decoding[at:]]
        credit_s -= meter.excess_s
    return []

"""Limits the time that each tenant's grammar masks may add to a step.

Masks are computed on the engine's thread, so every request waits for them. Each tenant has a token
bucket of seconds, and sequences whose masks it cannot pay for sit the step out. That changes when
their tokens are sampled, and never which.
"""

from collections import Counter
from dataclasses import dataclass, field

from ...common.costs import step_seconds
from ...common.protocol.events import Rates
from ..mask_meter import MAX_CREDIT_S, MaskAccount, MaskMeter
from ..sequence import Sequence, SequenceGroup

_MASK_FRACTION = 0.5  # of the model's time for a step; the tenants split it
# Each draft needs a mask too, so a tenant may draft only with credit for this many masks for each
# of its sequences.
_MASKS_WITH_DRAFTS = 8
# A worker's only tenant delays nobody, and is limited only so that a request of another tenant
# would not wait long when it arrives. Its masks may take this many times a step's fixed cost, and
# at least `_SOLE_TENANT_S`, so the extra steps that the limit causes cost little.
_SOLE_TENANT_STEPS = 20
_SOLE_TENANT_S = 0.1


@dataclass(slots=True)
class _TenantAccount(MaskAccount):
    requests: dict[SequenceGroup, None] = field(default_factory=dict)  # those with a grammar


class MaskBudget:
    """The accounts of all tenants.

    An instance is falsy while no tenant uses a grammar or is in debt, so the scheduler can skip it.
    """

    def __init__(self) -> None:
        self._accounts: dict[str, _TenantAccount] = {}  # a debt outlives its requests
        self._requests: Counter[str] = Counter()  # by tenant, with a grammar or without

    def __bool__(self) -> bool:
        return bool(self._accounts)

    def add(self, seq_group: SequenceGroup) -> None:
        """Connect a new request's meters to its tenant's account."""
        tenant = seq_group.request.tenant.id
        self._requests[tenant] += 1
        for sequence in seq_group.sequences:
            if meter := sequence.mask_meter:
                account = self._accounts.setdefault(tenant, _TenantAccount())
                account.requests[seq_group] = None
                meter.account = account
                meter.turn = account.masks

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
        num_sequences = sum([len(each.sequences) for each in running])
        model_s = step_seconds(rates, num_sequences, context_tokens=context_tokens)
        meters = {tenant: _running_meters(each) for tenant, each in self._accounts.items()}
        wanted_s = {tenant: sum([each.excess_s for each in meters[tenant]]) for tenant in meters}
        self._distribute(_MASK_FRACTION * model_s, wanted_s)
        if len(self._requests) == 1:
            [sole_tenant] = self._requests
            if account := self._accounts.get(sole_tenant):
                account.credit_s = max(_SOLE_TENANT_S, _SOLE_TENANT_STEPS * rates.step_s) + model_s
        elif num_sequences == sum(map(len, meters.values())):  # all have grammars
            _forgive_common_debt([self._accounts[tenant] for tenant in meters if meters[tenant]])

        left_out = []
        for tenant, account in list(self._accounts.items()):
            account.may_draft = _MASKS_WITH_DRAFTS * wanted_s[tenant] < account.credit_s
            if wanted_s[tenant] >= account.credit_s:
                left_out += _beyond_credit(account)
            elif not account.requests and account.credit_s >= MAX_CREDIT_S:
                del self._accounts[tenant]
        return left_out

    def _distribute(self, seconds: float, wanted_s: dict[str, float]) -> None:
        """Credit every tenant with `seconds` divided by the number of tenants that need any."""
        accounts = self._accounts
        in_need = [name for name in accounts if wanted_s[name] > 0 or accounts[name].credit_s < 0]
        earned_s = seconds / max(1, len(in_need))
        for account in accounts.values():
            account.credit_s = min(account.credit_s + earned_s, max(MAX_CREDIT_S, earned_s))


def _forgive_common_debt(accounts: list[_TenantAccount]) -> None:
    """If all running sequences are in debt, nobody gains by waiting, so forgive them equally."""
    best_credit_s = max([each.credit_s for each in accounts], default=1.0)
    if best_credit_s <= 0:
        for account in accounts:
            account.credit_s += MAX_CREDIT_S - best_credit_s


def _running_meters(account: _TenantAccount) -> list[MaskMeter]:
    return [
        sequence.mask_meter
        for seq_group in account.requests
        if seq_group.running
        for sequence in seq_group.sequences
        if sequence.mask_meter
    ]


def _beyond_credit(account: _TenantAccount) -> list[Sequence]:
    """Return the tenant's decoding sequences that must wait.

    The sequences take turns, and the last one to run may overdraw the credit.
    """
    decoding = [
        (sequence.mask_meter, sequence)
        for seq_group in account.requests
        if seq_group.running and not seq_group.is_prefilling()
        for sequence in seq_group.sequences
        # A sequence with neither a row nor a token to feed is waiting for a step in flight.
        if sequence.mask_meter
        and (sequence.row is not None or sequence.computed < len(sequence.tokens))
    ]
    decoding.sort(key=lambda pair: pair[0].turn)
    credit_s = account.credit_s
    for index, (meter, _) in enumerate(decoding):
        if credit_s <= 0:
            return [sequence for _, sequence in decoding[index:]]
        credit_s -= meter.excess_s
    return []

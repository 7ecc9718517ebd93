"""Records the time that grammar masks take, for `scheduler/mask_budget.py` to limit it."""

from dataclasses import dataclass

MAX_CREDIT_S = 0.05  # the most that a tenant saves up

_FREE_S = 0.00025  # for each mask. Those of usual JSON schemas take a tenth of this on average.
_DECAY = 0.75  # what is left of a slow mask's weight in the estimate, after each faster one


@dataclass(slots=True)
class MaskAccount:
    """One tenant's token bucket of seconds for computing masks."""

    credit_s: float = MAX_CREDIT_S  # negative after masks that took longer than expected
    may_draft: bool = True
    masks: int = 0  # computed so far


class MaskMeter:
    """One sequence's use of its grammar. It charges no tenant until the scheduler has it."""

    __slots__ = ("account", "expected_s", "turn")

    def __init__(self, expected_s: float = 0.0) -> None:
        self.account = MaskAccount()
        self.expected_s = expected_s  # for the next mask
        self.turn = 0  # of a tenant's sequences, the one with the lowest has waited longest

    @property
    def excess_s(self) -> float:
        """What the next mask is expected to cost beyond the time that every mask gets free."""
        return max(0.0, self.expected_s - _FREE_S)

    def charge(self, seconds: float) -> None:
        """Charge for grammar work other than a mask, such as consuming a token."""
        self.account.credit_s -= seconds

    def charge_mask(self, seconds: float) -> None:
        account = self.account
        account.credit_s += _FREE_S - seconds
        account.masks += 1
        self.turn = account.masks
        self.expected_s = max(seconds, _DECAY * self.expected_s)

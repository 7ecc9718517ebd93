"""How long a step may be: alike however deep a prompt is, and short for a prompt that passes."""

from math import inf, sqrt

from ...common.protocol.events import Rates

_LONGEST_STEP = 1.25  # in full steps at the start of a prompt
_LEAST_CHUNK = 8  # a step's first chunk has at least this part of its tokens
_ALIGNMENT = 16
_SPARE_TIME = 0.04  # the share of a worker's time that short steps may waste
_SAVED_STEPS = 8
_STALL_SHARE = 1 / 6  # of the stall limit: a step's prompts may take so much, and so may its rows

UNTIMED = Rates(1, 0, 0, 0)  # only tokens count


def tokens_within(seconds: float, start: int, tokens: int, rates: Rates) -> int:
    """How many of a prompt's `tokens` from position `start` on can be computed in that time."""
    if prefill_seconds(start, tokens, rates) <= seconds:
        return tokens
    if seconds <= 0:
        return 0
    first_s = rates.token_s + start * rates.pair_s
    return int(2 * seconds / (first_s + sqrt(first_s**2 + 2 * rates.pair_s * seconds)))


def prefill_seconds(start: int, tokens: int, rates: Rates) -> float:
    return tokens * (rates.token_s + (start + tokens / 2) * rates.pair_s)


class ChunkSizer:
    """A step is `begin`, then `chunk` and `spend` for each prompt, then `end`."""

    def __init__(self, step_tokens: int) -> None:
        self.stall_timeout_s = inf  # a step that takes so long gets its worker replaced
        self._step_tokens = step_tokens
        self._credit_s = float("inf")  # for the fixed cost of extra steps
        self.begin(UNTIMED, 0)

    def begin(self, rates: Rates, decodes: int) -> None:
        self._rates, self._prefill_s, self._is_short = rates, 0.0, False
        self._decode_s = decodes * rates.token_s

    def chunk(self, start: int, tokens: int) -> int:
        """How many of the `tokens` from position `start` on are in time."""
        fitting = tokens_within(self._left_s(), start, tokens, self._rates)
        if fitting < tokens:
            least = 0 if self._prefill_s else max(1, self._step_tokens // _LEAST_CHUNK)
            tokens = min(tokens, max(least, fitting - fitting % _ALIGNMENT))
        safe = tokens_within(self._allowance_s - self._prefill_s, start, tokens, self._rates)
        return safe if self._prefill_s else min(tokens, max(1, safe))

    def can_decode(self, rows: int, context_tokens: int) -> bool:
        """Whether a step of so many decoding rows would stay well within the stall limit."""
        return self._rows_seconds(rows, context_tokens) <= self._allowance_s

    def expected_s(self, rows: int, context_tokens: int) -> float:
        """How long the step that was planned last should take, with those decoding rows."""
        return self._rates.step_s + self._prefill_s + self._rows_seconds(rows, context_tokens)

    def spend(self, start: int, tokens: int) -> None:
        self._prefill_s += self._seconds(start, tokens)

    def leaves_out(self, tokens: int, context_tokens: int = 0) -> bool:
        """Whether to put off work that would take longer than the prompts planned so far."""
        rates, work_s = self._rates, self._rows_seconds(tokens, context_tokens)
        pays = work_s > rates.step_s + self._prefill_s and self._credit_s >= rates.step_s
        self._is_short |= pays
        return pays

    def end(self) -> None:
        step_s = self._rates.step_s
        earned_s = _SPARE_TIME * (step_s + self._decode_s + self._prefill_s)
        self._credit_s = min(self._credit_s + earned_s, _SAVED_STEPS * step_s)
        self._credit_s -= self._is_short * step_s

    @property
    def _allowance_s(self) -> float:
        """Never so little that steps would spend most of their time on their fixed cost."""
        return max(_STALL_SHARE * self.stall_timeout_s, 2 * self._rates.step_s)

    def _rows_seconds(self, rows: int, context_tokens: int) -> float:
        return rows * self._rates.token_s + context_tokens * self._rates.context_s

    def _left_s(self) -> float:
        step_s = self._rates.step_s
        longest_s = _LONGEST_STEP * (step_s + self._seconds(0, self._step_tokens))
        return longest_s - step_s - self._decode_s - self._prefill_s

    def _seconds(self, start: int, tokens: int) -> float:
        return prefill_seconds(start, tokens, self._rates)

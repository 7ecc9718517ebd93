"""How long a step may be: alike however deep a prompt is, and short for a prompt that passes."""

from math import sqrt

from ..protocol.events import Rates

_LONGEST_STEP = 1.25  # in full steps at the start of a prompt
_LEAST_CHUNK = 8  # a step's first chunk has at least this part of its tokens
_ALIGNMENT = 16
_SPARE_TIME = 0.04  # the share of a worker's time that short steps may waste
_SAVED_STEPS = 8

UNTIMED = Rates(1, 0, 0, 0)  # only tokens count


class Pace:
    """A step is `begin`, then `chunk` and `spend` for each prompt, then `end`."""

    def __init__(self, step_tokens: int) -> None:
        self._step_tokens = step_tokens
        self._credit_s = float("inf")  # for the fixed cost of extra steps
        self.begin(UNTIMED, 0)

    def begin(self, rates: Rates, decodes: int) -> None:
        self._rates, self._prefill_s, self._is_short = rates, 0.0, False
        self._decode_s = decodes * rates.token_s

    def chunk(self, start: int, tokens: int) -> int:
        """How many of the `tokens` from position `start` on are in time."""
        left_s = self._left_s()
        if self._seconds(start, tokens) <= left_s:
            return tokens
        least = 0 if self._prefill_s else max(1, self._step_tokens // _LEAST_CHUNK)
        if left_s <= 0:
            return min(tokens, least)
        pair_s = self._rates.pair_s
        first_s = self._rates.token_s + start * pair_s
        fitting = int(2 * left_s / (first_s + sqrt(first_s**2 + 2 * pair_s * left_s)))
        return min(tokens, max(least, fitting - fitting % _ALIGNMENT))

    def spend(self, start: int, tokens: int) -> None:
        self._prefill_s += self._seconds(start, tokens)

    def leaves_out(self, tokens: int, context_tokens: int = 0) -> bool:
        """Whether to put off work that would take longer than the prompts planned so far."""
        rates = self._rates
        work_s = tokens * rates.token_s + context_tokens * rates.context_s
        pays = work_s > rates.step_s + self._prefill_s and self._credit_s >= rates.step_s
        self._is_short |= pays
        return pays

    def end(self) -> None:
        step_s = self._rates.step_s
        earned_s = _SPARE_TIME * (step_s + self._decode_s + self._prefill_s)
        self._credit_s = min(self._credit_s + earned_s, _SAVED_STEPS * step_s)
        self._credit_s -= self._is_short * step_s

    def _left_s(self) -> float:
        step_s = self._rates.step_s
        longest_s = _LONGEST_STEP * (step_s + self._seconds(0, self._step_tokens))
        return longest_s - step_s - self._decode_s - self._prefill_s

    def _seconds(self, start: int, tokens: int) -> float:
        return tokens * (self._rates.token_s + (start + tokens / 2) * self._rates.pair_s)

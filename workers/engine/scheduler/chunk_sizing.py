"""Sizes prefill chunks by their predicted time as well as by their tokens.

Attention makes a token dearer the deeper it lies in a prompt, so deep chunks are cut to keep all
steps about equally long. A step in which a short prompt ends may be kept short, so that its first
token comes sooner. No step may come near the stall timeout.
"""

from math import inf

from ...common import costs
from ...common.protocol.events import Rates

# A step may take this many times as long as a full step at the start of a prompt.
_LONGEST_STEP = 1.25
# A step's first chunk gets at least the step's token budget divided by this.
_LEAST_CHUNK_DIVISOR = 8
_ALIGNMENT = 16  # a chunk that is cut for time is a multiple of this many tokens
_SPARE_TIME = 0.04  # the fraction of a worker's time that short steps may waste
_SAVED_STEPS = 8  # credit can be saved up for this many short steps
# A step's prompts may take this fraction of the stall timeout, and so may its decoding rows.
_STALL_FRACTION = 1 / 6

UNTIMED = Rates(1, 0, 0, 0)  # with these rates, only the token budget limits a chunk


class ChunkSizer:
    """Keeps the time budget of the step that is being scheduled.

    For each step, call `begin`, then `chunk` and `spend` for each prompt, and then `end`.
    """

    def __init__(self, step_tokens: int) -> None:
        self.stall_timeout_s = inf  # a step that takes this long gets its worker replaced
        self._step_tokens = step_tokens
        # Keeping a step short causes an extra step, whose fixed cost is paid from this credit.
        self._credit_s = inf
        self.begin(UNTIMED, 0)

    def begin(self, rates: Rates, decodes: int) -> None:
        """Start a step that has `decodes` decoding rows and no prompt yet."""
        self._rates = rates
        self._decode_s = decodes * rates.token_s
        self._prefill_s = 0.0  # the predicted time of the chunks scheduled so far
        self._is_short = False

    def chunk(self, start: int, tokens: int) -> int:
        """Return how many of a prompt's `tokens` from position `start` on fit in this step.

        The step's first chunk gets at least one token, so that a prompt always advances.
        """
        is_first = not self._prefill_s
        fitting = costs.prefill_tokens_within(self._rates, start, start + tokens, self._left_s())
        if fitting < tokens:
            least = max(1, self._step_tokens // _LEAST_CHUNK_DIVISOR) if is_first else 0
            tokens = min(tokens, max(least, fitting - fitting % _ALIGNMENT))
        safe_s = self._stall_allowance_s - self._prefill_s
        safe_tokens = costs.prefill_tokens_within(self._rates, start, start + tokens, safe_s)
        return min(tokens, max(1, safe_tokens)) if is_first else safe_tokens

    def can_decode(self, rows: int, context_tokens: int) -> bool:
        """Return whether a step of so many decoding rows stays well within the stall timeout."""
        return self._rows_seconds(rows, context_tokens) <= self._stall_allowance_s

    def expected_s(self, rows: int, context_tokens: int) -> float:
        """Return how long the step that was scheduled last should take, with these decode rows."""
        return self._rates.step_s + self._prefill_s + self._rows_seconds(rows, context_tokens)

    def spend(self, start: int, tokens: int) -> None:
        """Record that a chunk of `tokens` tokens from position `start` on is in this step."""
        self._prefill_s += costs.prefill_seconds(self._rates, start, start + tokens)

    def leaves_out(self, tokens: int, context_tokens: int = 0) -> bool:
        """Decide whether to put off some work, so that the prompts scheduled so far end sooner.

        The work is put off if it would take longer than a step of those prompts, and there is
        credit for the extra step. `end` then charges for that step.
        """
        step_s = self._rates.step_s
        work_s = self._rows_seconds(tokens, context_tokens)
        if work_s > step_s + self._prefill_s and self._credit_s >= step_s:
            self._is_short = True
            return True
        return False

    def end(self) -> None:
        """Finish the step: earn credit for its time, and pay if it was kept short."""
        step_s = self._rates.step_s
        earned_s = _SPARE_TIME * (step_s + self._decode_s + self._prefill_s)
        self._credit_s = min(self._credit_s + earned_s, _SAVED_STEPS * step_s)
        if self._is_short:
            self._credit_s -= step_s

    @property
    def _stall_allowance_s(self) -> float:
        """The time that the stall timeout allows a step's prompts, and likewise its decode rows.

        It is never so little that steps would spend most of their time on their fixed cost.
        """
        return max(_STALL_FRACTION * self.stall_timeout_s, 2 * self._rates.step_s)

    def _rows_seconds(self, rows: int, context_tokens: int) -> float:
        return costs.compute_seconds(self._rates, rows, context_tokens=context_tokens)

    def _left_s(self) -> float:
        """Return how much more prefill time fits before the step is too long."""
        step_s = self._rates.step_s
        longest_s = _LONGEST_STEP * (
            step_s + costs.prefill_seconds(self._rates, 0, self._step_tokens)
        )
        return longest_s - step_s - self._decode_s - self._prefill_s

"""Structured output with llguidance: masks of the tokens that a grammar allows next."""

import math
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property, partial
from threading import Lock
from time import perf_counter, thread_time
from typing import Any, TypeVar

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from ...common.executors import raise_if_cancelled
from ...common.llguidance_errors import without_advice
from ...common.llguidance_stack import on_deep_stack
from ...common.protocol.errors import InvalidRequest
from ..mask_meter import MaskMeter

Result = TypeVar("Result")

_ITEMS_IN_ROW = 2**15  # the parser holds four for each optional property that may come next
_SAVED_MASKS = 100  # a request may spend the time allowed for this many masks at once
_BRIEF_S = 0.0005  # see `_timed`
_TOKENS_ON_ONE_FUEL = 16  # between the masks of a replay, which refill the lexer's work limit


@dataclass
class _Allowance:
    """Limits the CPU time of one request's masks, since every other request waits for them.

    llguidance's own limits count parser items, and an ambiguous grammar's masks take seconds
    within them. This counts the thread's time, so waiting for a core or the GIL costs nothing.
    """

    mask_s: float = math.inf  # allowed for each mask, on average
    owed_s: float = 0.0  # spent beyond that
    spent: bool = False  # the limit was exceeded, and the request must fail

    def charge(self, seconds: float) -> None:
        self.owed_s = max(0.0, self.owed_s + seconds - self.mask_s)
        self.spent |= self.owed_s > _SAVED_MASKS * self.mask_s


class _Compiled:
    """One request's grammar at its start.

    Copies of a matcher share its lexer, whose states count towards llguidance's limits and whose
    errors are final. So no two requests may use copies of one matcher.
    """

    def __init__(self, build: Callable[[], LLMatcher], is_spare: bool = False) -> None:
        self._build = build
        self.is_spare = is_spare
        self.matcher = on_deep_stack(build)
        self.saw_drafts = False

    @cached_property
    def spare(self) -> "_Compiled":
        """The same grammar with a new lexer, for when drafts have run this one into an error."""
        return _Compiled(self._build, is_spare=True)


class GrammarMatcher:
    """One answer's state in its request's grammar."""

    def __init__(self, compiled: _Compiled, vocabulary: int, allowance: _Allowance) -> None:
        self.meter = MaskMeter()
        self._compiled = compiled
        self._matcher = compiled.matcher.deep_copy()
        self._row_bytes = 4 * -(-vocabulary // 32)  # the tokenizer's rows may be longer
        self._allowance = allowance
        self._tokens: list[int] = []
        self._masks_ahead = 0  # how many of the next tokens have had their masks computed

    def fork(self) -> "GrammarMatcher":
        twin = copy(self)
        twin.meter = MaskMeter(self.meter.expected_s)
        twin._matcher = self._matcher.deep_copy()
        twin._tokens = self._tokens[:]
        return twin

    @property
    def takes_drafts(self) -> bool:
        """Whether to verify drafts. Rejected ones waste masks, which must not cause a failure."""
        near_limit = self._compiled.is_spare or self._allowance.owed_s > 0
        return self.meter.account.may_draft and not near_limit

    def allowed_run(self, tokens: list[int]) -> int:
        """Return how many of `tokens` could follow one another from here."""
        count = self._call(LLMatcher.validate_tokens, tokens)
        self._compiled.saw_drafts |= not self._compiled.is_spare
        return count

    def masks(self, drafts: Sequence[int]) -> bytes:
        """Return a row of bits for the next token, and one for the token after each draft."""
        self._masks_ahead = 1 + len(drafts)
        if self._allowance.spent:
            return bytes(self._row_bytes * (1 + len(drafts)))
        first = self._mask(self._matcher)
        if self._recovers(self._matcher):
            first = self._mask(self._matcher)
        if not drafts:
            return first
        # Drafts go to a copy. Not every grammar can be rolled back, and after a rollback llguidance
        # may repeat a rejected draft's mask.
        probe = self._call(LLMatcher.deep_copy)
        rows = self._draft_masks(probe, drafts)
        if self._recovers(probe):
            rows = self._draft_masks(self._matcher.deep_copy(), drafts)
        return first + rows

    def add(self, token: int) -> bool:
        """Take a token, and return whether the grammar allows nothing more."""
        if not self._masks_ahead:
            self.masks(())  # a resumed answer needs each mask to refill the lexer's work limit
        self._masks_ahead -= 1
        self._call(LLMatcher.consume_token, token)
        self._tokens.append(token)
        self.check()
        return self._matcher.is_stopped()

    def check(self) -> None:
        """Raise `InvalidRequest` if the grammar has failed or has taken too long."""
        if self._allowance.spent:
            cause = (
                f"it takes over this server's {1000 * self._allowance.mask_s:g} ms for each token. "
                "A grammar that can read one text in many ways does that."
            )
        else:
            cause = without_advice(self._matcher.get_error())
        if cause:
            raise InvalidRequest(
                f"The output format cannot be enforced: {cause}", "response_format"
            )

    def _draft_masks(self, matcher: LLMatcher, drafts: Sequence[int]) -> bytes:
        """Feed the drafts to `matcher`, and return the mask after each.

        A mask that fails allows no token, which matters only if its draft is accepted.
        """
        self._compiled.saw_drafts = True
        rows = []
        for draft in drafts:
            _, _, delay_s = _timed(matcher.consume_token, draft)
            self.meter.charge(delay_s)
            row = self._mask(matcher)
            rows.append(bytes(self._row_bytes) if matcher.is_error() else row)
        return b"".join(rows)

    def _mask(self, matcher: LLMatcher) -> bytes:
        mask, cpu_s, delay_s = _timed(matcher.compute_bitmask)
        self._allowance.charge(cpu_s)
        self.meter.charge_mask(delay_s)
        return mask[: self._row_bytes]

    def _call(self, method: Callable[..., Result], *arguments: Any) -> Result:
        """Call a method of the matcher, charge for its time, and repeat it after a recovery."""
        result, _, delay_s = _timed(method, self._matcher, *arguments)
        self.meter.charge(delay_s)
        return method(self._matcher, *arguments) if self._recovers(self._matcher) else result

    def _recovers(self, used: LLMatcher) -> bool:
        """If drafts may have caused an error, replay the answer on a lexer that has seen none.

        Return whether that was done. Which drafts a request gets depends on other requests, so
        they must never make it fail.
        """
        if not (self._compiled.saw_drafts and used.is_error()):
            return False
        began = perf_counter()  # by the wall clock, as another thread does the compiling
        self._compiled = self._compiled.spare
        self._matcher = self._compiled.matcher.deep_copy()
        for start in range(0, len(self._tokens), _TOKENS_ON_ONE_FUEL):
            self._matcher.compute_bitmask()
            self._matcher.consume_tokens(self._tokens[start : start + _TOKENS_ON_ONE_FUEL])
        self.meter.charge(perf_counter() - began)
        return True


def _timed(call: Callable[..., Result], *arguments: Any) -> tuple[Result, float, float]:
    """Return the result, its CPU time, and how long it held up the engine.

    The model's steps are timed by the wall clock, so on a busy machine slow calls must be too. A
    brief call is not to blame if another thread happens to run in the middle of it.
    """
    cpu_began, began = thread_time(), perf_counter()
    result = call(*arguments)
    cpu_s = thread_time() - cpu_began
    return result, cpu_s, cpu_s if cpu_s < _BRIEF_S else perf_counter() - began


class GrammarCompiler:
    """Compiles each request's grammar anew, which for a usual schema takes a millisecond."""

    def __init__(
        self, index_vocabulary: Callable[[], LLTokenizer], vocabulary: int, mask_s: float
    ) -> None:
        self._index_vocabulary = index_vocabulary
        self._vocabulary = vocabulary
        self._mask_s = mask_s
        self._tokenizer: LLTokenizer | None = None
        self._lock = Lock()

    def __call__(self, source: str) -> GrammarMatcher:
        limits = LLParserLimits(
            max_items_in_row=_ITEMS_IN_ROW, step_max_items=8 * _ITEMS_IN_ROW, verbose_errors=False
        )
        build = partial(LLMatcher, self.index(), source, log_level=0, limits=limits)
        raise_if_cancelled()
        allowance = _Allowance()
        grammar = GrammarMatcher(_Compiled(build), self._vocabulary, allowance)
        grammar.check()
        raise_if_cancelled()
        grammar.masks(())  # the first mask is the slow one, and has no time limit
        grammar.check()
        allowance.mask_s = self._mask_s
        return grammar

    def index(self) -> LLTokenizer:
        """Return llguidance's index of the vocabulary. The first call holds the GIL for a while."""
        with self._lock:
            self._tokenizer = self._tokenizer or self._index_vocabulary()
            return self._tokenizer


def index_vocabulary(tokenizer: Any, size: int, ends: list[int]) -> LLTokenizer:
    """Build llguidance's index of a transformers tokenizer, whose `ends` may end an answer.

    Unlike llguidance's `from_tokenizer`, this works in parts between which other threads can run,
    and copies the tokenizer only if it pads or truncates.
    """
    backend = tokenizer.backend_tokenizer
    if backend.padding or backend.truncation:
        backend = copy(backend)
        backend.no_padding()
        backend.no_truncation()
    ids = max(size, len(tokenizer))
    bare = LLTokenizer(backend.to_str(), n_vocab=ids, eos_token=ends, slices=[])
    return bare.with_slices(LLTokenizer.general_slices())

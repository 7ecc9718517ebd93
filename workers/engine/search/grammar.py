"""Structured output: which tokens a grammar allows, also after each of a run of drafts."""

import math
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import lru_cache, partial
from threading import Lock
from time import thread_time
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from ...protocol.errors import InvalidRequest
from ...readers.grammars import on_deep_stack
from ...readers.lanes import checkpoint

_REMEMBERED = 4  # grammars
_ITEMS_IN_ROW = 2**15  # the parser holds four for each optional property that may come next
_SAVED_MASKS = 100  # the allowance of so many can be spent at once


@dataclass
class _Allowance:
    """Of CPU time, for all of a request's answers. Every other request waits for its masks."""

    mask_s: float = math.inf
    owed_s: float = 0.0
    spent: bool = False

    def charge(self, seconds: float) -> None:
        self.owed_s = max(0.0, self.owed_s + seconds - self.mask_s)
        self.spent |= self.owed_s > _SAVED_MASKS * self.mask_s


class Grammar:
    def __init__(self, matcher: LLMatcher, vocabulary: int, allowance: _Allowance) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._allowance = allowance

    def fork(self, allowance: _Allowance | None = None) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._vocabulary, allowance or self._allowance)

    def allowed_run(self, tokens: list[int]) -> int:
        """How many of `tokens` could follow one another from here."""
        return self._matcher.validate_tokens(tokens)

    def masks(self, drafts: Sequence[int]) -> bytes:
        """A row of bits for the next token, and one for the token after each allowed draft."""
        row_bytes = 4 * -(-self._vocabulary // 32)  # the tokenizer's may be longer
        if self._allowance.spent:
            return bytes(row_bytes * (1 + len(drafts)))
        rows = [self._mask()]
        for draft in drafts:
            self._matcher.consume_token(draft)
            rows.append(self._mask())
        self._matcher.rollback(len(drafts))
        return b"".join([row[:row_bytes] for row in rows])

    def add(self, token: int) -> bool:
        """Return whether nothing more can follow."""
        self._matcher.consume_token(token)
        self.check()
        return self._matcher.is_stopped()

    def check(self) -> None:
        if self._allowance.spent:
            cause = (
                f"it takes over this server's {1000 * self._allowance.mask_s:g} ms for each token. "
                "A grammar that can read one text in many ways does that."
            )
        elif not (cause := self._matcher.get_error()):
            return
        raise InvalidRequest(f"The output format cannot be enforced: {cause}", "response_format")

    def _mask(self) -> bytes:
        began, mask = thread_time(), self._matcher.compute_bitmask()
        self._allowance.charge(thread_time() - began)
        return mask


class GrammarCompiler:
    """Remembers the last few, for the prompts of a list for one."""

    def __init__(
        self, index_vocabulary: Callable[[], LLTokenizer], vocabulary: int, mask_s: float
    ) -> None:
        self._index_vocabulary, self._vocabulary = index_vocabulary, vocabulary
        self._mask_s = mask_s
        self._tokenizer: LLTokenizer | None = None
        self._lock = Lock()
        self._recent = lru_cache(_REMEMBERED)(self._compile)

    def __call__(self, source: str, salt: str = "") -> Grammar:
        """The salt keeps timing from telling of another tenant's schemas."""
        return self._recent(source, salt).fork(_Allowance(self._mask_s))

    def index(self) -> LLTokenizer:
        """The first call holds the interpreter's lock for a while."""
        with self._lock:
            self._tokenizer = self._tokenizer or self._index_vocabulary()
            return self._tokenizer

    def _compile(self, source: str, _salt: str) -> Grammar:
        limits = LLParserLimits(
            max_items_in_row=_ITEMS_IN_ROW, step_max_items=8 * _ITEMS_IN_ROW, verbose_errors=False
        )
        compile_source = partial(LLMatcher, self.index(), source, log_level=0, limits=limits)
        checkpoint()
        grammar = Grammar(on_deep_stack(compile_source), self._vocabulary, _Allowance())
        grammar.check()
        checkpoint()
        grammar.masks(())  # the first mask is the slow one
        grammar.check()
        return grammar


def index_vocabulary(tokenizer: Any, size: int, ends: list[int]) -> LLTokenizer:
    """llguidance's `from_tokenizer`, in parts between which other threads run, and with no copy."""
    backend = tokenizer.backend_tokenizer
    if backend.padding or backend.truncation:
        backend = copy(backend)
        backend.no_padding()
        backend.no_truncation()
    ids = max(size, len(tokenizer))
    bare = LLTokenizer(backend.to_str(), n_vocab=ids, eos_token=ends, slices=[])
    return bare.with_slices(LLTokenizer.general_slices())

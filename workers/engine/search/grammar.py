"""Structured output: which tokens a grammar allows, also after each of a run of drafts."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import lru_cache, partial
from threading import Lock
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from ...protocol.errors import InvalidRequest
from ...readers.grammars import on_deep_stack
from ...readers.lanes import checkpoint

_REMEMBERED = 4  # grammars
_ITEMS_IN_ROW = 2**15  # the parser holds four for each optional property that may come next


class Grammar:
    def __init__(self, matcher: LLMatcher, vocabulary: int) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary

    def fork(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._vocabulary)

    def allowed_run(self, tokens: list[int]) -> int:
        """How many of `tokens` could follow one another from here."""
        return self._matcher.validate_tokens(tokens)

    def masks(self, drafts: Sequence[int]) -> bytes:
        """A row of bits for the next token, and one for the token after each allowed draft."""
        rows = [self._matcher.compute_bitmask()]
        for draft in drafts:
            self._matcher.consume_token(draft)
            rows.append(self._matcher.compute_bitmask())
        self._matcher.rollback(len(drafts))
        row_bytes = 4 * -(-self._vocabulary // 32)  # the tokenizer's may be longer
        return b"".join([row[:row_bytes] for row in rows])

    def add(self, token: int) -> bool:
        """Return whether nothing more can follow."""
        self._matcher.consume_token(token)
        self.check()
        return self._matcher.is_stopped()

    def check(self) -> None:
        if self._matcher.is_error():
            raise InvalidRequest(
                f"The output format cannot be enforced: {self._matcher.get_error()}",
                "response_format",
            )


class GrammarCompiler:
    """What it returns is shared, by the prompts of a list for one: use only forks of it."""

    def __init__(self, index_vocabulary: Callable[[], LLTokenizer], vocabulary: int) -> None:
        self._index_vocabulary, self._vocabulary = index_vocabulary, vocabulary
        self._tokenizer: LLTokenizer | None = None
        self._lock = Lock()
        self._recent = lru_cache(_REMEMBERED)(self._compile)

    def __call__(self, source: str, salt: str = "") -> Grammar:
        """The salt keeps timing from telling of another tenant's schemas."""
        return self._recent(source, salt)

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
        grammar = Grammar(on_deep_stack(compile_source), self._vocabulary)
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

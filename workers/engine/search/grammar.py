"""Structured output: which tokens a grammar allows, also after each of a run of drafts."""

from collections.abc import Callable, Sequence
from functools import partial
from threading import Lock

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from ...protocol.errors import InvalidRequest
from ...readers.grammars import on_deep_stack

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
    """Indexing the vocabulary takes about a second, so it waits for the first grammar."""

    def __init__(self, index_vocabulary: Callable[[], LLTokenizer], vocabulary: int) -> None:
        self._index_vocabulary, self._vocabulary = index_vocabulary, vocabulary
        self._tokenizer: LLTokenizer | None = None
        self._lock = Lock()

    def __call__(self, source: str) -> Grammar:
        with self._lock:
            self._tokenizer = self._tokenizer or self._index_vocabulary()
        limits = LLParserLimits(
            max_items_in_row=_ITEMS_IN_ROW, step_max_items=8 * _ITEMS_IN_ROW, verbose_errors=False
        )
        compile_source = partial(LLMatcher, self._tokenizer, source, log_level=0, limits=limits)
        grammar = Grammar(on_deep_stack(compile_source), self._vocabulary)
        grammar.check()
        grammar.masks(())  # the first mask is the slow one
        grammar.check()
        return grammar

"""Tokenizes a prompt that `control_tokens.py` has marked, so that marked tokens stay text."""

import secrets
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

from tokenizers import AddedToken, Encoding, Tokenizer

from .control_tokens import MARK

_ALIAS = secrets.token_hex(8)  # in every alias, so that no client can spell one


class Tokens(NamedTuple):
    """The tokens of one text."""

    ids: list[int]
    ends: list[int]  # where each token ends, in the text without its marks


class _Occurrence(NamedTuple):
    """An added token, and the range of characters in a text that spell it."""

    id: int
    start: int
    end: int

    def holds_any(self, sorted_positions: list[int]) -> bool:
        return bisect_left(sorted_positions, self.start) < bisect_left(sorted_positions, self.end)


class MarkedEncoder:
    """Tokenizes text that may hold marks. Any thread may use it.

    Tokenizing a text in pieces would give SentencePiece's leading space to each piece. So a text is
    tokenized whole, by a twin of the tokenizer that knows the added tokens only by secret aliases.
    """

    def __init__(self, backend: Any, unknown_id: int | None = None) -> None:
        self._backend = backend
        self._unknown_id = unknown_id
        self._added: dict[int, AddedToken] = backend.get_added_tokens_decoder()
        self._ids = {token.content: id for id, token in self._added.items()}
        self._longest = max(map(len, self._ids), default=0)

    def ids(self, texts: list[str], add_special_tokens: bool = False) -> list[list[int]]:
        """Returns the token ids of each text. Texts without marks are tokenized as one batch."""
        # Only the batch forms release the interpreter's lock.
        plain = [text for text in texts if MARK not in text]
        encoded = iter(
            self._backend.encode_batch_fast(plain, add_special_tokens=add_special_tokens)
        )
        return [
            self.encode(text, add_special_tokens).ids if MARK in text else next(encoded).ids
            for text in texts
        ]

    def encode(self, text: str, add_special_tokens: bool = False) -> Tokens:
        """Tokenizes one text, reading each added token that holds a mark as ordinary text."""
        pieces = text.split(MARK)
        text = "".join(pieces)
        marked = list(accumulate(map(len, pieces[:-1])))  # the marked characters' positions
        [encoding] = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)
        ids, offsets = encoding.ids, encoding.offsets
        added = [
            _Occurrence(id, *offset)
            for id, offset in zip(ids, offsets, strict=True)
            if id in self._added
        ]
        if not any(occurrence.holds_any(marked) for occurrence in added):
            return Tokens(ids, [end for _, end in offsets])
        kept = []
        for occurrence in added:
            if occurrence.holds_any(marked):
                # This marked token may overlap the template's next token and so have hidden it from
                # the tokenizer. For example, a client's `[e~` before the template's `[e~[` is read
                # as the token `[e~[`, followed by `e~[`.
                after_mark = marked[bisect_left(marked, occurrence.end) - 1] + 1
                hidden = self._starting_in(text, range(after_mark, occurrence.end))
                kept += [each for each in hidden if not each.holds_any(marked)]
            else:
                kept.append(occurrence)
        return self._encode_keeping(text, kept, add_special_tokens)

    def _starting_in(self, text: str, starts: range) -> Iterator[_Occurrence]:
        """Yields the added tokens that `text` spells from each of `starts`, longest first."""
        for start in starts:
            for end in range(min(start + self._longest, len(text)), start, -1):
                if (id := self._ids.get(text[start:end])) is not None:
                    yield _Occurrence(id, start, end)

    def _encode_keeping(
        self, text: str, kept: list[_Occurrence], add_special_tokens: bool
    ) -> Tokens:
        """Tokenizes `text` so that only the added tokens in `kept` stay single tokens."""
        pieces = []
        done = 0
        alias_ends = []  # where each alias ends in the aliased text
        growth = [0]  # by how much the text has grown, up to each alias
        for id, start, end in kept:
            content, alias = self._added[id].content, self._alias(id)
            position = text.find(content, max(start, done), end)
            if position >= 0:
                pieces += [text[done:position], alias]
                done = position + len(content)
                growth.append(growth[-1] + len(alias) - len(content))
                alias_ends.append(done + growth[-1])
        twin, _ = self._twin
        aliased = "".join([*pieces, text[done:]])
        [encoding] = twin.encode_batch([aliased], add_special_tokens=add_special_tokens)
        tokens = Tokens([], [])
        for id, end in self._original_ids(encoding):
            tokens.ids.append(id)
            tokens.ends.append(end - growth[bisect_right(alias_ends, end)])
        return tokens

    def _original_ids(self, encoding: Encoding) -> Iterator[tuple[int, int]]:
        """Yields each of the twin's tokens as an id of the model's tokenizer, with its end."""
        _, originals = self._twin
        rows = zip(encoding.ids, encoding.offsets, encoding.special_tokens_mask, strict=True)
        for id, (_, end), from_post_processor in rows:
            if from_post_processor:
                yield id, end
            elif id in originals:
                yield originals[id], end
            elif id in self._added and id != self._unknown_id:
                # The vocabulary itself has joined the characters into the control token again.
                for character in self._added[id].content:
                    yield from ((each.id, end) for each in self._backend.model.tokenize(character))
            else:
                yield id, end

    def _alias(self, id: int) -> str:
        content = self._added[id].content
        return content if content.isspace() else f"<{_ALIAS}:{id}>"

    @cached_property
    def _twin(self) -> tuple[Tokenizer, dict[int, int]]:
        """The twin, which shares the vocabulary's memory, and the original id of each alias."""
        twin = Tokenizer(self._backend.model)
        twin.normalizer = self._backend.normalizer
        twin.pre_tokenizer = self._backend.pre_tokenizer
        twin.post_processor = self._backend.post_processor
        twin.add_tokens(
            [
                AddedToken(
                    self._alias(id),
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    normalized=token.normalized,
                )
                for id, token in self._added.items()
            ]
        )
        aliases = twin.get_vocab()
        return twin, {aliases[self._alias(id)]: id for id in self._added}

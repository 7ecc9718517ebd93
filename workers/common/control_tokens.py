"""Keeps a client's text from becoming a control token in the prompt that a template builds.

Before the template runs, `TextMarker` puts `MARK` in front of one character of each control token
that a client's string spells, or could help to spell. `MarkedEncoder` then takes the marks out, and
reads every token that holds a marked character as ordinary text. A mark elsewhere changes nothing.
"""

import copy
import re
import secrets
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any, NamedTuple, Self

from tokenizers import AddedToken, Encoding, Tokenizer

# Digits survive a template's filters, such as `tojson` and `upper`, and Python's `repr`.
MARK = str(10**19 + secrets.randbelow(9 * 10**19))
_ALIAS = secrets.token_hex(8)

_NEVER = "(?!)"
_SHORT_TEXT = 100  # characters; up to here, one search that rules out all marks saves time


def unmarked(text: str) -> str:
    return text.replace(MARK, "")


def control_tokens(added: Mapping[int, AddedToken], markup: str) -> set[str]:
    """Returns the special tokens, and the other added tokens that structure a prompt.

    Those are the tags that `markup` spells, like Qwen's `<tool_call>`, and all with a bar, like
    DeepSeek's `<｜User｜>`. Added words, runs of spaces and Gemma's HTML tags are just text.
    """

    def is_tag(text: str) -> bool:
        shaped = len(text) > 2 and not text[0].isalnum() and text.strip() == text
        return shaped and ("|" in text or "｜" in text or text in markup)

    return {
        token.content
        for token in added.values()
        if token.content.strip() and (token.special or is_tag(token.content))
    }


class TextMarker:
    """Marks the control tokens in strings that one template will print, in linear time."""

    def __init__(
        self,
        tokens: Collection[str],
        literals: Collection[str] = (),
        separators: Collection[str] = (),
        ignore_case: bool = False,
    ) -> None:
        """`literals` are the template's own strings. It may cut a text at any of `separators`."""
        self._flags = flags = re.IGNORECASE if ignore_case else re.NOFLAG
        self._tokens = known = set(tokens)
        self._whole_tokens = _token_patterns(known, flags)
        # The proper prefixes and suffixes of tokens, which neighbouring text could complete.
        heads: set[str] = set()
        tails: set[str] = set()
        for token in known:
            cuts = range(1, len(token))
            if not token[0].isalnum():
                heads.update(token[:cut] for cut in cuts)
            if not token[-1].isalnum():
                tails.update(token[cut:] for cut in cuts)
        self._longest = max(map(len, known), default=0)
        self._reversed_head = re.compile(_any_of(head[::-1] for head in heads), flags)
        self._tail = re.compile(_any_of(tails), flags)
        self._middles = _middles(known, literals)
        separators = [each for each in separators if each]
        self._separator = re.compile(_any_of(separators)) if separators else None
        # A text with none of these characters holds no token, head, tail or separator.
        edges = {text[index] for text in [*known, *separators] for index in (0, -1)}
        self._edge = re.compile(_any_of(edges), flags)

    def allowing(self, tokens: set[str]) -> Self:
        """Returns a marker that does not mark these tokens where a text spells them whole."""
        marker = copy.copy(self)
        marker._whole_tokens = _token_patterns(self._tokens - tokens, self._flags)
        return marker

    def mark(self, text: str, on_work: Callable[[], None] = lambda: None) -> str:
        """Returns `text` with its marks.

        `on_work` is called for each token and separator that is found, and may raise.
        """
        if len(text) <= _SHORT_TEXT and not self._edge.search(text):
            return self._mark_ends(text) if text.strip() in self._middles else text

        def mark_last(match: re.Match[str]) -> str:
            on_work()
            return match[0] + MARK

        for pattern in self._whole_tokens:
            text = pattern.sub(mark_last, text)
        if self._separator is None:
            return self._mark_ends(text)
        pieces = []
        done = 0
        for match in self._separator.finditer(text):
            on_work()
            pieces += [self._mark_ends(text[done : match.start()]), match[0]]
            done = match.end()
        return "".join([*pieces, self._mark_ends(text[done:])])

    def _mark_ends(self, text: str) -> str:
        """Marks a part of a token at either end, which the text beside it could complete."""
        core = text.strip()
        start = len(text) - len(text.lstrip())
        positions = set()
        if core in self._middles or self._reversed_head.match(core[: -self._longest : -1]):
            positions.add(start + len(core) - 1)
        if tail := self._tail.match(core):
            positions.add(start + tail.end() - 1)
        for position in sorted(positions, reverse=True):
            text = text[:position] + MARK + text[position:]
        return text


def _token_patterns(tokens: set[str], flags: re.RegexFlag) -> list[re.Pattern[str]]:
    """Returns patterns whose matches end where a mark belongs, before a token's last character."""
    # A mark in a token also breaks every longer token that contains it.
    shortest = sorted(token for token in tokens if tokens.isdisjoint(_substrings(token)))
    # With one pattern for each first character, `re` can skip quickly to the candidates.
    return [
        re.compile(_any_of(group, leave_last=True), flags)
        for _, group in groupby(shortest, key=lambda token: token[0])
    ]


def _substrings(token: str) -> Iterator[str]:
    for length in range(1, len(token)):
        yield from (token[at : at + length] for at in range(len(token) - length + 1))


def _middles(tokens: Iterable[str], literals: Collection[str]) -> set[str]:
    """Returns the strings that become a token between two literals, as in `'<' ~ key ~ '>'`.

    A string that is itself a literal is left out, since the template may compare with it.
    """
    tokens = list(tokens)
    lengths = range(1, max(map(len, tokens), default=0))
    endings = {literal[-length:] for literal in literals for length in lengths}
    beginnings = {literal[:length] for literal in literals for length in lengths}
    middles = {
        token[start:end]
        for token in tokens
        for start in range(1, len(token))
        if token[:start] in endings
        for end in range(start + 1, len(token))
        if token[end:] in beginnings
    }
    return middles.difference(literals)


def _any_of(words: Iterable[str], leave_last: bool = False) -> str:
    """Returns a pattern in the shape of a trie, so that a thousand words cost no more than a few.

    It matches the shortest word. With `leave_last`, the match stops before the last character.
    """
    branches = []
    for first, group in groupby(sorted(words), key=lambda word: word[0]):
        rests = [word[1:] for word in group]
        escaped = re.escape(first)
        if "" not in rests:
            branches.append(escaped + _any_of(rests, leave_last))
        else:
            branches.append(f"(?={escaped})" if leave_last else escaped)
    if len(branches) == 1:
        return branches[0]
    return f"(?:{'|'.join(branches)})" if branches else _NEVER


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
                # It may have hidden the template's next token, as `[e~` does before `[e~[`.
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

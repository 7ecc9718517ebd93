"""Keeps a client's text from becoming a control token in the prompt that a template builds.

Before the template runs, `TextMarker` puts `MARK` in front of one character of each control token
that a client's string spells, or could help to spell. `marked_encoder.py` then takes the marks out,
and reads every token that holds a marked character as ordinary text. A mark elsewhere changes
nothing.
"""

import copy
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import groupby
from typing import Self

from tokenizers import AddedToken

# Digits survive a template's filters, such as `tojson` and `upper`, and Python's `repr`.
MARK = str(10**19 + secrets.randbelow(9 * 10**19))

_NEVER = "(?!)"
# For a text of up to this many characters, it is quicker to check first whether it has any
# character that begins or ends a token or a separator.
_SHORT_TEXT = 100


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
        """`literals` are the strings in the template's source.

        `separators` are the strings at which the template may split a client's text.
        """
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

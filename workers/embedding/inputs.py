"""Turns a request's texts or ids into what the encoder is fed, cutting only when asked to."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np
from tokenizers import normalizers
from transformers import PreTrainedTokenizerFast

from ..models.encoders.recipe import Recipe
from ..protocol.encoding import EmbedRequest, Encoded, RerankRequest, TokenizeRequest
from ..protocol.errors import InvalidRequest, TooLong

# The tokenizer has one pool of threads for all requests. Small pieces let them take turns.
_PIECE_CHARACTERS = 2**16
_MOST_CHARACTERS = 2**21  # of one text: tokenizing takes some hundred bytes for each
_SEND_TEXT = (
    "Send text, or the ids that /tokenize gives. LangChain's OpenAIEmbeddings sends tiktoken's ids "
    "unless check_embedding_ctx_length=False."
)


class Item(NamedTuple):
    token_ids: Sequence[int]
    type_start: int  # tokens from here on have type 1


@dataclass(frozen=True)
class _Frame:
    """The special tokens that a tokenizer puts round one text or two."""

    opening: list[int]
    between: list[int]
    closing: list[int]
    typed_tail: int | None  # special tokens of type 1; None if the second text has type 0

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerFast, *probe: str) -> "_Frame":
        sample = tokenizer(*probe)
        ids, owners = sample["input_ids"], sample.sequence_ids()
        text = [at for at, owner in enumerate(owners) if owner is not None]
        between = [ids[at] for at in range(text[0], text[-1]) if owners[at] is None]
        typed = sum(sample.get("token_type_ids", ()))
        typed_tail = typed - owners.count(1) if typed else None
        return cls(ids[: text[0]], between, ids[text[-1] + 1 :], typed_tail)

    def __len__(self) -> int:
        return len(self.opening) + len(self.between) + len(self.closing)

    def around(self, first: Sequence[int], second: Sequence[int] = ()) -> Item:
        ids = [*self.opening, *first, *self.between, *second, *self.closing]
        typed = 0 if self.typed_tail is None else len(second) + self.typed_tail
        return Item(ids, len(ids) - typed)


@dataclass(frozen=True)
class _Limit:
    tokens: int
    truncates: bool

    def check(self, length: int, field: str, index: int, subject: str = "has") -> None:
        if length > self.tokens and not self.truncates:
            however = (
                f"{field}[{index}] {subject} {length} tokens, but the model takes at most "
                f"{self.tokens}. Shorten it, or set truncate_prompt_tokens."
            )
            raise TooLong(length, self.tokens, however, field)


class InputReader:
    """Safe to use from several threads at once."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerFast, recipe: Recipe, vocabulary: int, truncates: bool
    ) -> None:
        self._single = _Frame.of(tokenizer, "a")
        self._pair = _Frame.of(tokenizer, "a", "a")
        self._recipe = recipe
        self._vocabulary = vocabulary
        self._truncates = truncates  # where a request does not say
        self._tokenizer = backend = tokenizer.backend_tokenizer
        # A tokenizer file can ask for both, and would then cut inputs silently.
        backend.no_truncation()
        backend.no_padding()
        if recipe.lower_case:
            own = [backend.normalizer] if backend.normalizer else []
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])

    def read_inputs(self, request: EmbedRequest) -> list[Item]:
        limit = self._limit(request.truncate_tokens, len(self._single) + 1)
        for index, entry in enumerate(request.inputs):
            if not entry:
                raise InvalidRequest(f"input[{index}] is empty; it needs text or tokens.", "input")
        if not isinstance(request.inputs[0], str):
            rows = cast(Sequence[Sequence[int]], request.inputs)
            return [self._from_ids(index, ids, limit) for index, ids in enumerate(rows)]
        texts = [self._recipe.prompt + cast(str, text) for text in request.inputs]
        items = []
        for index, ids in enumerate(self._tokenize(texts, "input")):
            limit.check(len(ids) + len(self._single), "input", index)
            items.append(self._single.around(ids[: limit.tokens - len(self._single)]))
        return items

    def read_pairs(self, request: RerankRequest) -> list[Item]:
        limit = self._limit(request.truncate_tokens, len(self._pair) + 2)
        [query] = self._tokenize([self._recipe.prompt + request.query], "query")
        items = []
        for index, document in enumerate(self._tokenize(request.documents, "documents")):
            length = len(query) + len(document) + len(self._pair)
            limit.check(length, "documents", index, "and the query have")
            first, second = _share(len(query), len(document), limit.tokens - len(self._pair))
            items.append(self._pair.around(query[:first], document[:second]))
        return items

    def tokenize(self, request: TokenizeRequest) -> Encoded:
        """With its special tokens, the text as `read_inputs` would feed it uncut."""
        prompt = self._recipe.prompt if request.add_special_tokens else ""
        [ids] = self._tokenize([prompt + request.text], "prompt")
        if request.add_special_tokens:
            ids = list(self._single.around(ids).token_ids)
        pieces = [self._tokenizer.id_to_token(token) for token in ids]
        return Encoded(np.empty((0, 0), np.float32), 0, token_ids=[ids], pieces=pieces)

    def _limit(self, asked: int | None, least: int) -> _Limit:
        most = self._recipe.max_tokens
        if asked is None or asked == -1:
            return _Limit(most, truncates=self._truncates or asked is not None)
        if not least <= asked <= most:
            raise InvalidRequest(
                f"truncate_prompt_tokens is {asked}, but this model accepts {least} to {most}, "
                f"or -1 for {most}.",
                "truncate_prompt_tokens",
            )
        return _Limit(asked, truncates=True)

    def _tokenize(self, texts: Sequence[str], field: str) -> Iterator[list[int]]:
        piece, size = [], 0
        for index, text in enumerate(texts):
            if len(text) > _MOST_CHARACTERS:
                name = field if field in ("query", "prompt") else f"{field}[{index}]"
                raise InvalidRequest(
                    f"{name} has {len(text)} characters, but a text may have at most "
                    f"{_MOST_CHARACTERS}, even to be truncated.",
                    field,
                )
            piece.append(text)
            size += len(text)
            if size >= _PIECE_CHARACTERS or index == len(texts) - 1:
                for encoding in self._tokenizer.encode_batch_fast(piece, add_special_tokens=False):
                    yield encoding.ids
                piece, size = [], 0

    def _from_ids(self, index: int, ids: Sequence[int], limit: _Limit) -> Item:
        """Ids are fed as they are: without the special tokens, they are another tokenizer's."""
        for token in (min(ids), max(ids)):
            if not 0 <= token < self._vocabulary:
                raise InvalidRequest(
                    f"input[{index}] has the token id {token}, but this model's ids run from 0 to "
                    f"{self._vocabulary - 1}. {_SEND_TEXT}",
                    "input",
                )
        opening, closing = self._single.opening, self._single.closing
        if [*ids[: len(opening)], *ids[len(ids) - len(closing) :]] != opening + closing:
            raise InvalidRequest(
                f"input[{index}] does not begin with the ids {opening} and end with {closing}, as "
                f"this model's tokenizer would make it. {_SEND_TEXT}",
                "input",
            )
        limit.check(len(ids), "input", index)
        if len(ids) > limit.tokens:
            ids = [*ids[: limit.tokens - len(closing)], *closing]
        return Item(ids, len(ids))


def _share(first: int, second: int, room: int) -> tuple[int, int]:
    """The most that each text may keep when the longer is cut first, as in transformers."""
    shorter = min(first, second, room // 2)
    return (shorter, room - shorter) if first <= second else (room - shorter, shorter)

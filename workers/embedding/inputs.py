"""Turns a request's texts or token ids into encoder inputs, truncating only when asked to."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np
from tokenizers import normalizers
from transformers import PreTrainedTokenizerFast

from ..common.executors import raise_if_cancelled
from ..common.protocol.encoding import EmbedRequest, Encoded, RerankRequest, TokenizeRequest
from ..common.protocol.errors import InvalidRequest
from ..models.encoders.recipe import Recipe
from .chats import ChatReader
from .limits import TokenLimit, check_characters, truncated_lengths
from .prompted_pairs import PromptedPairs

# The tokenizer has one pool of threads for all requests. Texts go to it in groups of about this
# size, so that requests take turns.
_GROUP_CHARACTERS = 2**16
_SEND_TEXT = (
    "Send text, or the ids that /tokenize gives. LangChain's OpenAIEmbeddings sends tiktoken's ids "
    "unless check_embedding_ctx_length=False."
)


class EncoderInput(NamedTuple):
    """One sequence as the encoder is fed it, with its special tokens."""

    token_ids: Sequence[int]
    type_start: int  # the tokens from this index on have token type 1


@dataclass(frozen=True)
class _SpecialTokens:
    """The special tokens that a tokenizer puts round one text or two."""

    opening: list[int]
    between: list[int]
    closing: list[int]
    typed_tail: int | None  # how many special tokens have type 1; None if all tokens have type 0

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerFast, *probe: str) -> "_SpecialTokens":
        """Find the special tokens by tokenizing `probe`, which is one text or a pair."""
        sample = tokenizer(*probe)
        ids = sample["input_ids"]
        sources = sample.sequence_ids()  # for each token, its text's index, or None if special
        text_indices = [index for index, source in enumerate(sources) if source is not None]
        first = text_indices[0]
        last = text_indices[-1]
        between = [ids[index] for index in range(first, last) if sources[index] is None]
        type_1_tokens = sum(sample.get("token_type_ids", ()))
        typed_tail = type_1_tokens - sources.count(1) if type_1_tokens else None
        return cls(ids[:first], between, ids[last + 1 :], typed_tail)

    def __len__(self) -> int:
        return len(self.opening) + len(self.between) + len(self.closing)

    def around(self, first: Sequence[int], second: Sequence[int] = ()) -> EncoderInput:
        """Return the input made of one text's ids, or a pair's, and the special tokens."""
        ids = [*self.opening, *first, *self.between, *second, *self.closing]
        typed = 0 if self.typed_tail is None else len(second) + self.typed_tail
        return EncoderInput(ids, len(ids) - typed)


_NO_SPECIAL_TOKENS = _SpecialTokens([], [], [], None)


class InputReader:
    """Tokenizes and checks the inputs of requests. Several threads may use it at once."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerFast, recipe: Recipe, vocabulary: int, truncates: bool
    ) -> None:
        self._single = _SpecialTokens.of(tokenizer, "a")
        self._pair = _SpecialTokens.of(tokenizer, "a", "a")
        self._recipe = recipe
        self._vocabulary = vocabulary
        self._truncates = truncates  # the default, for a request that does not say
        self._tokenizer = backend = tokenizer.backend_tokenizer
        # A tokenizer file can turn on padding and truncation, which would cut inputs silently.
        backend.no_truncation()
        backend.no_padding()
        if recipe.lower_case:
            existing = [backend.normalizer] if backend.normalizer else []
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *existing])
        self._chats = ChatReader(tokenizer) if tokenizer.chat_template else None
        self._prompted_pairs: PromptedPairs | None = None
        if recipe.pair_prompt:
            self._prompted_pairs = PromptedPairs(
                backend, recipe.pair_prompt, tokenizer.unk_token_id
            )

    def read_inputs(self, request: EmbedRequest) -> list[EncoderInput]:
        """Return an encoder input for each text or list of ids in a request, or for its chat."""
        special = self._single if request.add_special_tokens else _NO_SPECIAL_TOKENS
        limit = self._limit(request.truncate_tokens, len(special) + 1)
        limit = replace(limit, keeps_end=request.truncation_side == "left")
        for index, entry in enumerate(request.inputs):
            if not entry:
                raise InvalidRequest(f"input[{index}] is empty; it needs text or tokens.", "input")
        field = "messages" if request.chat else "input"
        rows: Iterable[Sequence[int]]
        if request.inputs and isinstance(request.inputs[0], str):
            prompt = self._prompt(request.prompt_name)
            rows = self._tokenize([prompt + cast(str, text) for text in request.inputs], field)
        elif request.prompt_name is not None:
            raise InvalidRequest(
                "prompt_name needs texts, not token ids or messages.", "prompt_name"
            )
        elif request.chat:
            if not self._chats:
                raise InvalidRequest("This model has no chat template; send input.", field)
            rows = [self._chats.token_ids(request.chat)]
        else:
            rows = cast(Sequence[Sequence[int]], request.inputs)
            return [self._from_ids(index, ids, limit, special) for index, ids in enumerate(rows)]
        items = []
        for index, ids in enumerate(rows):
            if not len(ids) + len(special):
                raise InvalidRequest(f"{field}[{index}] has no tokens.", field)
            limit.check(len(ids) + len(special), field, index)
            items.append(special.around(limit.cut(ids, len(special))))
        return items

    def read_pairs(self, request: RerankRequest) -> list[EncoderInput]:
        """Return an encoder input for each document of a rerank request, paired with the query."""
        limit = self._limit(request.truncate_tokens, len(self._pair) + 2)
        prompt = self._recipe.pair_prompt
        instruction = request.instruction
        if instruction and not (prompt and prompt.takes_instruction):
            raise InvalidRequest("This reranker takes no instruction.", "instruction")
        [short_query] = self._cut([request.query], request.max_query_tokens, "query")
        documents = self._cut(request.documents, request.max_document_tokens, "documents")
        request = replace(request, query=short_query, documents=list(documents))
        if self._prompted_pairs:
            rows = self._prompted_pairs.rows(request, self._recipe.prompt, limit)
            return [EncoderInput(ids, len(ids)) for ids in rows]
        [query] = self._tokenize([self._recipe.prompt + request.query], "query")
        items = []
        for index, document in enumerate(self._tokenize(request.documents, "documents")):
            length = len(query) + len(document) + len(self._pair)
            limit.check(length, "documents", index, "and the query have")
            first, second = truncated_lengths(
                len(query), len(document), limit.tokens - len(self._pair)
            )
            items.append(self._pair.around(query[:first], document[:second]))
        return items

    def tokenize(self, request: TokenizeRequest) -> Encoded:
        """Tokenize a text. With special tokens, the ids are what `read_inputs` gives uncut."""
        prompt = (
            self._recipe.prompt
            if request.add_special_tokens and not self._recipe.pair_prompt
            else ""
        )
        [ids] = self._tokenize([prompt + request.text], "prompt")
        if request.add_special_tokens:
            ids = list(self._single.around(ids).token_ids)
        pieces = [self._tokenizer.id_to_token(token) or "" for token in ids]
        return Encoded(np.empty((0, 0), np.float32), 0, token_ids=[ids], pieces=pieces)

    def _prompt(self, name: str | None) -> str:
        """Return the prompt of that name, which goes before each text, or the default prompt."""
        recipe = self._recipe
        if name is None:
            return recipe.prompt
        if name not in recipe.prompts:
            raise InvalidRequest(
                f"prompt_name is {name!r:.80}, but this model has {', '.join(recipe.prompts)}.",
                "prompt_name",
            )
        if recipe.prompts[name] and not recipe.pools_prompt:
            raise InvalidRequest(
                "This model leaves its prompts out of pooling, which is unsupported.", "prompt_name"
            )
        return recipe.prompts[name]

    def _limit(self, asked: int | None, min_tokens: int) -> TokenLimit:
        """Return the limit for a request whose `truncate_prompt_tokens` is `asked`."""
        max_tokens = self._recipe.max_tokens
        if asked is None or asked == -1:
            return TokenLimit(max_tokens, truncates=self._truncates or asked is not None)
        if not min_tokens <= asked <= max_tokens:
            raise InvalidRequest(
                f"truncate_prompt_tokens is {asked}, but this model accepts {min_tokens} to "
                f"{max_tokens}, or -1 for {max_tokens}.",
                "truncate_prompt_tokens",
            )
        return TokenLimit(asked, truncates=True)

    def _tokenize(self, texts: Sequence[str], field: str) -> Iterator[list[int]]:
        """Yield each text's ids, without special tokens. Errors name the request's `field`."""
        group = []
        characters = 0
        for index, text in enumerate(texts):
            check_characters(text, field, index)
            group.append(text)
            characters += len(text)
            if characters >= _GROUP_CHARACTERS or index == len(texts) - 1:
                raise_if_cancelled()
                for encoding in self._tokenizer.encode_batch_fast(group, add_special_tokens=False):
                    yield encoding.ids
                group = []
                characters = 0

    def _cut(self, texts: Sequence[str], max_tokens: int, field: str) -> Iterator[str]:
        """Yield each text up to the end of its first `max_tokens` tokens, or whole if that is 0."""
        for index, text in enumerate(texts):
            end = None
            if max_tokens:
                check_characters(text, field, index)
                raise_if_cancelled()
                [encoding] = self._tokenizer.encode_batch([text], add_special_tokens=False)
                if len(encoding) > max_tokens:
                    end = encoding.offsets[max_tokens - 1][1]
            yield text[:end]

    def _from_ids(
        self, index: int, ids: Sequence[int], limit: TokenLimit, special: _SpecialTokens
    ) -> EncoderInput:
        """Check token ids that the client gave, and return them as an input.

        Ids that lack the `special` tokens most likely come from another tokenizer, so they
        are refused.
        """
        for token in (min(ids), max(ids)):
            if not 0 <= token < self._vocabulary:
                raise InvalidRequest(
                    f"input[{index}] has the token id {token}, but this model's ids run from 0 to "
                    f"{self._vocabulary - 1}. {_SEND_TEXT}",
                    "input",
                )
        opening = special.opening
        closing = special.closing
        if [*ids[: len(opening)], *ids[len(ids) - len(closing) :]] != opening + closing:
            raise InvalidRequest(
                f"input[{index}] does not begin with the ids {opening} and end with {closing}, as "
                f"this model's tokenizer would make it. {_SEND_TEXT}",
                "input",
            )
        limit.check(len(ids), "input", index)
        if len(ids) > limit.tokens:
            ids = special.around(
                limit.cut(ids[len(opening) : len(ids) - len(closing)], len(special))
            ).token_ids
        return EncoderInput(ids, len(ids))

"""Builds the prompts for a language model that reranks."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator

from tokenizers import Tokenizer

from ..common.control_tokens import TextMarker, control_tokens, unmarked
from ..common.executors import raise_if_cancelled
from ..common.marked_encoder import MarkedEncoder, Tokens
from ..common.protocol.encoding import RerankRequest
from ..common.protocol.errors import InvalidRequest
from ..models.encoders.pairs import PairPrompt
from .limits import TokenLimit, check_characters, truncated_lengths


class PromptedPairs:
    """Tokenizes a query and each document inside the reranker's prompt.

    Truncation cuts only the query and the document, never the prompt round them. A query, document
    or instruction that spells a control token stays plain text.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: PairPrompt, unknown_id: int | None) -> None:
        self._prompt = prompt
        self._encode = MarkedEncoder(tokenizer, unknown_id).encode
        literals = [prompt.plain, *prompt.instructed, prompt.between, prompt.closing]
        tokens = control_tokens(tokenizer.get_added_tokens_decoder(), "\n".join(literals))
        self._marker = TextMarker(tokens, literals)

    def rows(
        self, request: RerankRequest, default_instruction: str, limit: TokenLimit
    ) -> Iterator[list[int]]:
        """Yield the token ids of the prompt for each document.

        Each prompt is tokenized whole, since a token may cross the edge of a text.
        """
        prompt = self._prompt
        encode = self._encode
        mark = self._marker.mark
        check_characters(request.instruction or "", "instruction", 0)
        check_characters(request.query, "query", 0)
        opening = prompt.opening(mark(request.instruction or "") or default_instruction)
        query = request.query
        prompt_tokens = len(encode(opening + prompt.between + prompt.closing).ids)
        if prompt_tokens + 2 > limit.tokens:  # the query and the document need a token each
            raise InvalidRequest(
                f"The model's prompt, with its instruction, has {prompt_tokens} tokens, which "
                f"leaves the texts no room in {limit.tokens}.",
                "truncate_prompt_tokens" if (request.truncate_tokens or 0) > 0 else "instruction",
            )
        if limit.truncates:
            # Cut a long query once, or its surplus would be tokenized again for every document.
            ends = encode(mark(query)).ends
            if len(ends) > limit.tokens:
                query = query[: ends[limit.tokens]]
        head = opening + mark(query) + prompt.between
        query_start = len(unmarked(opening))
        document_start = len(unmarked(head))
        for index, document in enumerate(request.documents):
            raise_if_cancelled()
            check_characters(document, "documents", index)
            encoded = encode(head + mark(document) + prompt.closing)
            ids = encoded.ids
            limit.check(len(ids), "documents", index, "and the query, in the model's prompt, have")
            if len(ids) > limit.tokens:
                query_range = _token_range(encoded, query_start, query)
                document_range = _token_range(encoded, document_start, document)
                budget = limit.tokens - (len(ids) - len(query_range) - len(document_range))
                query_kept, document_kept = truncated_lengths(
                    len(query_range), len(document_range), budget
                )
                del ids[document_range[document_kept:].start : document_range.stop]
                del ids[query_range[query_kept:].start : query_range.stop]
            yield ids


def _token_range(tokens: Tokens, start: int, text: str) -> range:
    """Return the tokens whose last character is in `text`, which begins at `start`."""
    return range(bisect_right(tokens.ends, start), bisect_left(tokens.ends, start + len(text) + 1))

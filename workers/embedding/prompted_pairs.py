"""Pairs for a language model that reranks. Only the two texts are ever cut, never the prompt."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator

from tokenizers import Tokenizer

from ..common.control_tokens import MarkedEncoder, TextMarker, Tokens, control_tokens, unmarked
from ..common.executors import raise_if_cancelled
from ..common.protocol.encoding import RerankRequest
from ..common.protocol.errors import InvalidRequest
from ..models.encoders.pairs import PairPrompt
from .limits import Limit, check_characters, share


class PromptedPairs:
    """A query, document or instruction that spells a control token stays text."""

    def __init__(self, tokenizer: Tokenizer, prompt: PairPrompt, unknown_id: int | None) -> None:
        self._prompt = prompt
        self._encode = MarkedEncoder(tokenizer, unknown_id).encode
        literals = [prompt.plain, *prompt.instructed, prompt.between, prompt.closing]
        tokens = control_tokens(tokenizer.get_added_tokens_decoder(), "\n".join(literals))
        self._marker = TextMarker(tokens, literals)

    def rows(self, request: RerankRequest, default_task: str, limit: Limit) -> Iterator[list[int]]:
        """Each prompt is tokenized whole, since a token may span the edge of a text."""
        prompt = self._prompt
        encode = self._encode
        mark = self._marker.mark
        check_characters(request.instruction or "", "instruction", 0)
        check_characters(request.query, "query", 0)
        opening = prompt.opening(mark(request.instruction or "") or default_task)
        query = request.query
        if (frame := len(encode(opening + prompt.between + prompt.closing).ids)) + 2 > limit.tokens:
            raise InvalidRequest(
                f"The model's prompt, with its instruction, has {frame} tokens, which leaves the "
                f"texts no room in {limit.tokens}.",
                "truncate_prompt_tokens" if (request.truncate_tokens or 0) > 0 else "instruction",
            )
        if limit.truncates and len(ends := encode(mark(query)).ends) > limit.tokens:
            query = query[: ends[limit.tokens]]  # or each document would tokenize the rest
        head = opening + mark(query) + prompt.between
        query_start = len(unmarked(opening))
        document_start = len(unmarked(head))
        for index, document in enumerate(request.documents):
            raise_if_cancelled()
            check_characters(document, "documents", index)
            whole = encode(head + mark(document) + prompt.closing)
            ids = whole.ids
            limit.check(len(ids), "documents", index, "and the query, in the model's prompt, have")
            if len(ids) > limit.tokens:
                first = _span(whole, query_start, query)
                second = _span(whole, document_start, document)
                room = limit.tokens - (len(ids) - len(first) - len(second))
                kept = share(len(first), len(second), room)
                del ids[second.start + min(kept[1], len(second)) : second.stop]
                del ids[first.start + min(kept[0], len(first)) : first.stop]
            yield ids


def _span(tokens: Tokens, start: int, text: str) -> range:
    """The tokens whose last character lies in the text."""
    return range(bisect_right(tokens.ends, start), bisect_left(tokens.ends, start + len(text) + 1))

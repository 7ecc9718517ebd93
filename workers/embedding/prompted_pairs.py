"""Pairs for a language model that reranks. Only the two texts are ever cut, never the prompt."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator

from tokenizers import Encoding, Tokenizer

from ..models.encoders.pairs import PairPrompt
from ..protocol.encoding import RerankRequest
from ..protocol.errors import InvalidRequest
from ..readers.lanes import checkpoint
from .limits import Limit, check_characters, share


def prompted_pairs(
    tokenizer: Tokenizer, prompt: PairPrompt, instruction: str, request: RerankRequest, limit: Limit
) -> Iterator[list[int]]:
    """Each prompt is tokenized whole, since a token may span the edge of a text."""

    def encode(text: str) -> Encoding:
        return tokenizer.encode_batch([text], add_special_tokens=False)[0]  # releases the GIL

    check_characters(instruction, "instruction", 0)
    check_characters(request.query, "query", 0)
    opening, query = prompt.opening(instruction), request.query
    if (frame := len(encode(opening + prompt.between + prompt.closing))) + 2 > limit.tokens:
        raise InvalidRequest(
            f"The model's prompt, with its instruction, has {frame} tokens, which leaves the texts "
            f"no room in {limit.tokens}.",
            "truncate_prompt_tokens" if (request.truncate_tokens or 0) > 0 else "instruction",
        )
    if limit.truncates and len(alone := encode(query)) > limit.tokens:
        query = query[: alone.offsets[limit.tokens][1]]  # or each document would tokenize the rest
    head = opening + query + prompt.between
    for index, document in enumerate(request.documents):
        checkpoint()
        check_characters(document, "documents", index)
        whole = encode(head + document + prompt.closing)
        limit.check(len(whole), "documents", index, "and the query, in the model's prompt, have")
        ids = whole.ids
        if len(ids) > limit.tokens:
            first, second = _span(whole, len(opening), query), _span(whole, len(head), document)
            room = limit.tokens - (len(ids) - len(first) - len(second))
            kept = share(len(first), len(second), room)
            del ids[second.start + min(kept[1], len(second)) : second.stop]
            del ids[first.start + min(kept[0], len(first)) : first.stop]
        yield ids


def _span(encoding: Encoding, start: int, text: str) -> range:
    """The tokens whose last character lies in the text."""
    ends = [end for _, end in encoding.offsets]
    return range(bisect_right(ends, start), bisect_left(ends, start + len(text) + 1))

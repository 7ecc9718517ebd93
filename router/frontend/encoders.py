"""Embedding and reranking models. Their methods check at once, and return the work to await."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from ...configs.api import Limits
from ...workers.protocol.encoding import (
    EmbedRequest,
    Encoded,
    EncoderRequest,
    RerankRequest,
    TokenizeRequest,
)
from ...workers.protocol.errors import InvalidRequest
from .validation import check_count


@dataclass(frozen=True)
class Encoder:
    name: str
    encode: Callable[[EncoderRequest], Awaitable[Encoded]]
    max_tokens: int | None = None  # of one input

    def tokenize(self, text: str, add_special_tokens: bool = True) -> Awaitable[Encoded]:
        return self.encode(TokenizeRequest(text, add_special_tokens))


class Embedder(Encoder):
    def embed(
        self,
        inputs: Sequence[str] | Sequence[Sequence[int]],
        limits: Limits,
        truncate_tokens: int | None = None,
        dimensions: int | None = None,
        prompt_name: str | None = None,
    ) -> Awaitable[Encoded]:
        _check_size("input", len(inputs), limits)
        return self.encode(EmbedRequest(inputs, truncate_tokens, dimensions, prompt_name))


class Reranker(Encoder):
    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        limits: Limits,
        truncate_tokens: int | None = None,
        instruction: str | None = None,
    ) -> Awaitable[Encoded]:
        _check_size("documents", len(documents), limits)
        return self.encode(RerankRequest(query, documents, truncate_tokens, instruction))


def _check_size(field: str, count: int, limits: Limits) -> None:
    if not count:
        raise InvalidRequest(f"{field} is empty; it needs at least one item.", field)
    check_count(field, count, limits.inputs)

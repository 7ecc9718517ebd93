"""The front ends of embedding and reranking models.

Their methods validate their input when called, and return an awaitable that does the work.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ...configs.api import Limits
from ...workers.common.protocol.encoding import (
    EmbedRequest,
    Encoded,
    EncoderRequest,
    RerankRequest,
    TokenizeRequest,
)
from ...workers.common.protocol.errors import InvalidRequest
from ...workers.common.protocol.requests import Tenant
from .options.validation import check_count

_PAIRS_AT_ONCE = 32  # each is a request in the encoder's queue


@dataclass(frozen=True)
class Encoder:
    """What embedders and rerankers share. `encode` sends one request to the model's workers."""

    name: str
    encode: Callable[[EncoderRequest], Awaitable[Encoded]]
    max_tokens: int | None = None  # the longest input that the model takes
    aliases: tuple[str, ...] = ()
    version: str = ""  # the id of its `ModelVersion`
    settings_digest: str = ""  # covers the settings that change its answers

    def for_tenant(self, tenant: Tenant) -> Self:
        """Returns a copy whose requests belong to `tenant`."""
        return replace(self, encode=lambda request: self.encode(replace(request, tenant=tenant)))

    def tokenize(self, text: str, add_special_tokens: bool = True) -> Awaitable[Encoded]:
        return self.encode(TokenizeRequest(text, add_special_tokens))

    def score(
        self,
        queries: Sequence[str],
        documents: Sequence[str],
        limits: Limits,
        truncate_tokens: int | None = None,
        instruction: str | None = None,
    ) -> Awaitable[Encoded]:
        """Scores each document against the single query, or against the query at its own index."""
        _check_size("documents", len(documents), limits)
        if len(queries) not in (1, len(documents)):
            raise InvalidRequest(
                f"There are {len(queries)} queries for {len(documents)} documents; give one, or "
                "one for each.",
                "queries",
            )
        return self._score(queries, documents, truncate_tokens, instruction)

    async def _score(
        self,
        queries: Sequence[str],
        documents: Sequence[str],
        truncate_tokens: int | None,
        instruction: str | None,
    ) -> Encoded:
        raise NotImplementedError


class Embedder(Encoder):
    """An embedding model. It scores a pair by the cosine similarity of its two vectors."""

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

    async def _score(
        self,
        queries: Sequence[str],
        documents: Sequence[str],
        truncate_tokens: int | None,
        instruction: str | None,
    ) -> Encoded:
        if instruction:
            raise InvalidRequest(f"instruction is for a reranker, not {self.name}.", "instruction")
        encoded = await self.encode(EmbedRequest([*queries, *documents], truncate_tokens))
        rows = await asyncio.to_thread(
            cosines, encoded.rows[: len(queries)], encoded.rows[len(queries) :]
        )
        return Encoded(rows[:, None], encoded.tokens)


class Reranker(Encoder):
    """A cross-encoder, which reads a query and a document together and gives their score."""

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

    async def _score(
        self,
        queries: Sequence[str],
        documents: Sequence[str],
        truncate_tokens: int | None,
        instruction: str | None,
    ) -> Encoded:
        if len(queries) == 1:
            return await self.encode(
                RerankRequest(queries[0], documents, truncate_tokens, instruction)
            )
        pairs = [
            RerankRequest(query, [document], truncate_tokens, instruction)
            for query, document in zip(queries, documents, strict=True)
        ]
        # The first pair decides the version, since scores of two versions cannot be compared.
        scored = [await self.encode(pairs[0])]
        rest = [replace(pair, version=scored[0].version) for pair in pairs[1:]]
        for start in range(0, len(rest), _PAIRS_AT_ONCE):
            scored += await asyncio.gather(*map(self.encode, rest[start : start + _PAIRS_AT_ONCE]))
        return Encoded(
            np.concatenate([result.rows for result in scored]),
            sum(result.tokens for result in scored),
        )


@dataclass(frozen=True)
class PendingEncoder:
    """An encoder none of whose workers has started, so it is not known to embed or rerank."""

    name: str
    resolve: Callable[[], Awaitable[Encoder]]
    aliases: tuple[str, ...] = ()


def cosines(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the cosine similarity of each pair of rows."""
    x, y = first.astype(float), second.astype(float)
    return (x * y).sum(-1) / (np.linalg.norm(x, axis=-1) * np.linalg.norm(y, axis=-1))


def _check_size(field: str, count: int, limits: Limits) -> None:
    if not count:
        raise InvalidRequest(f"{field} is empty; it needs at least one item.", field)
    check_count(field, count, limits.inputs)

"""Embedding and reranking models. Their methods check at once, and return the work to await."""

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
    name: str
    encode: Callable[[EncoderRequest], Awaitable[Encoded]]
    max_tokens: int | None = None  # of one input
    aliases: tuple[str, ...] = ()
    version: str = ""  # the id of its `ModelVersion`
    settings_digest: str = ""  # of the settings that change its answers

    def serving(self, tenant: Tenant) -> Self:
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
        """A row for each document: against the one query, or against its own."""
        _check_size("documents", len(documents), limits)
        if len(queries) not in (1, len(documents)):
            raise InvalidRequest(
                f"There are {len(queries)} queries for {len(documents)} documents; give one, or "
                "one for each.",
                "queries",
            )
        return self._score(queries, documents, truncate_tokens, instruction)

    async def _score(
        self, queries: Sequence[str], documents: Sequence[str], cut: int | None, task: str | None
    ) -> Encoded:
        raise NotImplementedError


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

    async def _score(
        self, queries: Sequence[str], documents: Sequence[str], cut: int | None, task: str | None
    ) -> Encoded:
        if task:
            raise InvalidRequest(f"instruction is for a reranker, not {self.name}.", "instruction")
        encoded = await self.encode(EmbedRequest([*queries, *documents], cut))
        rows = await asyncio.to_thread(
            cosines, encoded.rows[: len(queries)], encoded.rows[len(queries) :]
        )
        return Encoded(rows[:, None], encoded.tokens)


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

    async def _score(
        self, queries: Sequence[str], documents: Sequence[str], cut: int | None, task: str | None
    ) -> Encoded:
        if len(queries) == 1:
            return await self.encode(RerankRequest(queries[0], documents, cut, task))
        pairs = [RerankRequest(q, [d], cut, task) for q, d in zip(queries, documents, strict=True)]
        # The first pair decides the version, since scores of two versions cannot be compared.
        scored = [await self.encode(pairs[0])]
        rest = [replace(pair, version=scored[0].version) for pair in pairs[1:]]
        for at in range(0, len(rest), _PAIRS_AT_ONCE):
            scored += await asyncio.gather(*map(self.encode, rest[at : at + _PAIRS_AT_ONCE]))
        return Encoded(np.concatenate([s.rows for s in scored]), sum(s.tokens for s in scored))


@dataclass(frozen=True)
class UnmetEncoder:
    """Until one of its workers has started, nobody knows whether it embeds or reranks."""

    name: str
    meet: Callable[[], Awaitable[Encoder]]
    aliases: tuple[str, ...] = ()


def cosines(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Row by row."""
    x, y = first.astype(float), second.astype(float)
    return (x * y).sum(-1) / (np.linalg.norm(x, axis=-1) * np.linalg.norm(y, axis=-1))


def _check_size(field: str, count: int, limits: Limits) -> None:
    if not count:
        raise InvalidRequest(f"{field} is empty; it needs at least one item.", field)
    check_count(field, count, limits.inputs)

"""The front ends of models that embed, rerank or classify.

Their methods validate their input when called, and return an awaitable that does the work.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from ...configs.api import Limits
from ...workers.common.protocol.encoding import (
    EmbedRequest,
    Encoded,
    EncoderRequest,
    ModelTask,
    PoolingTask,
    RerankRequest,
    TokenizeRequest,
)
from ...workers.common.protocol.errors import InvalidRequest
from ...workers.common.protocol.requests import Tenant
from .options.validation import check_count

_PAIRS_AT_ONCE = 32  # each is a request in the encoder's queue


@dataclass(frozen=True)
class Encoder:
    """What all kinds of encoder share. `encode` sends one request to the model's workers."""

    tasks: ClassVar[tuple[PoolingTask, ...]] = ()  # those that `pool` takes; the default first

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

    def pool(self, request: EmbedRequest, limits: Limits) -> Awaitable[Encoded]:
        """Embeds or classifies the request's inputs, as its `task` says."""
        if request.task not in self.tasks:
            served = f"use {' or '.join(self.tasks)}" if self.tasks else "it only scores pairs"
            raise InvalidRequest(
                f"task is {request.task!r}, which {self.name} does not serve; {served}.", "task"
            )
        if request.chat:
            _check_size("messages", len(request.chat.messages), limits)
        else:
            _check_size("input", len(request.inputs), limits)
        return self.encode(request)

    @property
    def default_task(self) -> PoolingTask:
        return self.tasks[0] if self.tasks else "classify"


class Classifier(Encoder):
    """A sequence classifier or a reward model, which gives each input a score for each label."""

    tasks = ("classify",)


class TokenClassifier(Encoder):
    """A model that gives each token a score for each label."""

    tasks = ("token_classify",)


class Scorer(Encoder):
    """An encoder that can score pairs of texts."""

    def cutting(self, max_query_tokens: int, max_document_tokens: int) -> Self:
        """Returns a copy that cuts each query and document to so many tokens. 0 is no limit."""
        if not (max_query_tokens or max_document_tokens):
            return self

        def encode(request: EncoderRequest) -> Awaitable[Encoded]:
            if not isinstance(request, RerankRequest):
                field = "max_tokens_per_query" if max_query_tokens else "max_tokens_per_doc"
                raise InvalidRequest(f"{field} is for a reranker, not {self.name}.", field)
            return self.encode(
                replace(
                    request,
                    max_query_tokens=max_query_tokens,
                    max_document_tokens=max_document_tokens,
                )
            )

        return replace(self, encode=encode)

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


class Embedder(Scorer):
    """An embedding model. It scores a pair by the cosine similarity of its two vectors."""

    tasks = ("embed", "token_embed")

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


class Reranker(Scorer):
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


class RerankingClassifier(Reranker, Classifier):
    """A classifier with one label, which takes a single text as well as a pair."""


def frontend_class(task: ModelTask, reranks: bool) -> type[Encoder]:
    """Returns the class of the front end for a model with this task."""
    classes: dict[ModelTask, type[Encoder]] = {
        "embed": Embedder,
        "classify": RerankingClassifier if reranks else Classifier,
        "token_classify": TokenClassifier,
        "score": Reranker,
    }
    return classes[task]


@dataclass(frozen=True)
class PendingEncoder:
    """An encoder none of whose workers has started, so its kind is not yet known."""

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

"""The methods of `LLM` that run an encoder: `embed`, `classify`, `encode` and `score`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import cycle
from typing import Any

import torch

from ...workers.common.protocol.encoding import Encoded, PoolingTask
from .batch import BatchRunner, Progress
from .encoding import LocalEncoder
from .inputs import as_prompts, for_each, input_fields, without_none
from .outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingOutput,
    PoolingRequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from .params import PoolingParams, Prompts

PoolingArgument = PoolingParams | Sequence[PoolingParams] | None


class PoolingMethods(ABC):
    """The base class of `LLM` that holds its encoder's methods. `LLM` owns the encoder."""

    _runner: BatchRunner
    _ids: Iterator[str]  # the ids of the outputs

    def embed(
        self,
        prompts: Prompts,
        *,
        prompt_name: str | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: Progress = True,
        pooling_params: PoolingArgument = None,
        tokenization_kwargs: dict[str, Any] | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """Return a vector for each prompt. The model must be an embedding model."""
        if (encoder := self._encoder()).reranks:
            raise ValueError(f"{encoder.settings.name!r} is a reranker; use score")
        changes = without_none(
            truncate_prompt_tokens=truncate_prompt_tokens, prompt_name=prompt_name
        )
        changes |= input_fields(tokenization_kwargs, None)
        results = self._pool(prompts, pooling_params, "embed", changes, use_tqdm)
        return [
            EmbeddingRequestOutput(
                next(self._ids),
                EmbeddingOutput(encoded.rows[0].tolist()),
                list(encoded.token_ids[0]),
            )
            for encoded in results
        ]

    def classify(
        self,
        prompts: Prompts,
        *,
        pooling_params: PoolingArgument = None,
        use_tqdm: Progress = True,
        tokenization_kwargs: dict[str, Any] | None = None,
    ) -> list[ClassificationRequestOutput]:
        """Return each prompt's probability of each label, or a reward model's score."""
        changes = input_fields(tokenization_kwargs, None)
        results = self._pool(prompts, pooling_params, "classify", changes, use_tqdm)
        return [
            ClassificationRequestOutput(
                next(self._ids), ClassificationOutput(each.rows[0].tolist()), [*each.token_ids[0]]
            )
            for each in results
        ]

    def encode(
        self,
        prompts: Prompts,
        pooling_params: PoolingArgument = None,
        *,
        use_tqdm: Progress = True,
        pooling_task: PoolingTask | None = None,
        tokenization_kwargs: dict[str, Any] | None = None,
    ) -> list[PoolingRequestOutput]:
        """Return an encoder's output for each prompt, or for each token, as a tensor."""
        changes = input_fields(tokenization_kwargs, None)
        results = self._pool(prompts, pooling_params, pooling_task, changes, use_tqdm)
        return [
            PoolingRequestOutput(
                next(self._ids),
                PoolingOutput(torch.tensor(each.by_input()[0])),
                [*each.token_ids[0]],
            )
            for each in results
        ]

    def score(
        self,
        data_1: Prompts,
        data_2: Prompts,
        /,
        *,
        instruction: str | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: Progress = True,
        pooling_params: PoolingParams | None = None,
        tokenization_kwargs: dict[str, Any] | None = None,
    ) -> list[ScoringRequestOutput]:
        """Score one query against each document, or equally many of both pair by pair."""
        encoder = self._encoder()
        queries = as_prompts(data_1)
        documents = as_prompts(data_2)
        if len(queries) not in (1, len(documents)):
            raise ValueError(f"there are {len(queries)} queries for {len(documents)} documents")
        changes = without_none(
            truncate_prompt_tokens=truncate_prompt_tokens, instruction=instruction
        )
        [params] = _params_for_each(
            pooling_params, 1, changes | input_fields(tokenization_kwargs, None)
        )
        pairs = list(zip(cycle(queries), documents))
        concurrency = encoder.settings.max_waiting_requests
        scored = self._runner.map(
            partial(encoder.score, params=params), pairs, concurrency, use_tqdm
        )
        return [ScoringRequestOutput(next(self._ids), ScoringOutput(s), ids) for s, ids in scored]

    @abstractmethod
    def _encoder(self) -> LocalEncoder:
        """Return the encoder, or raise if the model generates or has been closed."""

    def _pool(
        self,
        prompts: Prompts,
        pooling_params: PoolingArgument,
        task: PoolingTask | None,
        changes: dict[str, Any],
        progress: Progress,
    ) -> list[Encoded]:
        """Run each prompt on the encoder. `changes` replace fields of `pooling_params`."""
        encoder = self._encoder()
        listed = as_prompts(prompts)
        params = _params_for_each(pooling_params, len(listed), changes)
        return self._runner.map(
            lambda item: encoder.pool(item[0], item[1], task),
            list(zip(listed, params, strict=True)),
            encoder.settings.max_waiting_requests,
            progress,
        )


def _params_for_each(given: Any, prompts: int, changes: dict[str, Any]) -> list[PoolingParams]:
    """Return each prompt's parameters, with `changes` applied."""
    listed = for_each("pooling_params", given or PoolingParams(), prompts)
    return [PoolingParams(**each.model_dump() | changes) for each in listed]

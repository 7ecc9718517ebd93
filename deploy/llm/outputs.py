"""The result objects that the methods of `LLM` return, with vLLM's names and fields."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

from torch import Tensor

from ...workers.common.protocol.outputs import WeightSpan
from .params import LoRARequest

_Output = TypeVar("_Output")


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None  # the token's place among all tokens, from 1
    decoded_token: str | None


@dataclass
class SamplingMask:
    """For each token of an answer, the ids that it was sampled from."""

    token_ids: list[list[int]]


@dataclass
class CompletionOutput:
    """One of the answers to a prompt."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None
    stop_reason: int | str | None  # the request's own stop that ended it
    lora_request: LoRARequest | None
    weight_versions: list[WeightSpan] = field(default_factory=list)
    sampling_mask: SamplingMask | None = None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    """A prompt and its answers."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    lora_request: LoRARequest | None
    finished: bool = True


@dataclass
class BeamSearchSequence:
    """One finished beam."""

    tokens: list[int]  # These include the prompt's, as `text` does.
    text: str
    logprobs: list[dict[int, Logprob]]
    cum_logprob: float
    finish_reason: str | None


@dataclass
class BeamSearchOutput:
    """The beams of one prompt."""

    sequences: list[BeamSearchSequence]  # best first


@dataclass
class _EncoderRequestOutput(Generic[_Output]):
    """The fields that every result of an encoder has."""

    request_id: str
    outputs: _Output
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    finished: bool = True


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


class EmbeddingRequestOutput(_EncoderRequestOutput[EmbeddingOutput]):
    """One result of `LLM.embed`."""


@dataclass
class ScoringOutput:
    score: float


class ScoringRequestOutput(_EncoderRequestOutput[ScoringOutput]):
    """One result of `LLM.score`."""


@dataclass
class ClassificationOutput:
    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


class ClassificationRequestOutput(_EncoderRequestOutput[ClassificationOutput]):
    """One result of `LLM.classify`."""


@dataclass
class PoolingOutput:
    data: Tensor  # [dimensions], or [tokens, dimensions] for a task on tokens


class PoolingRequestOutput(_EncoderRequestOutput[PoolingOutput]):
    """One result of `LLM.encode`."""

"""The requests and answers of an encoder worker, which tokenizes its inputs itself."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from .requests import Tenant

# What a request asks for: a vector or the labels' scores, for each input or for each of its tokens.
PoolingTask = Literal["embed", "token_embed", "classify", "token_classify"]
# What a model is made for. A language model that reranks can only "score".
ModelTask = Literal["embed", "classify", "token_classify", "score"]


@dataclass(frozen=True, slots=True)
class ChatInput:
    """A conversation, which the worker renders with the model's chat template."""

    messages: Sequence[dict[str, str]]  # each has a role and its content
    add_generation_prompt: bool = False


@dataclass(frozen=True, slots=True)
class EmbedRequest:
    """Asks for a row of numbers for each input, or for each of its tokens."""

    inputs: Sequence[str | Sequence[int]]  # all texts, or all token ids
    truncate_tokens: int | None = None  # -1 is the model's limit
    dimensions: int | None = None
    prompt_name: str | None = None  # None is the model's default prompt
    tenant: Tenant = field(default_factory=Tenant)
    task: PoolingTask = "embed"
    # Whether to normalize vectors, or to turn logits into probabilities. None is the model's way.
    use_activation: bool | None = None
    add_special_tokens: bool = True
    truncation_side: Literal["left", "right"] | None = None  # which end is cut; None is the right
    chat: ChatInput | None = None  # if given, it is the one input, and `inputs` is empty

    @property
    def per_token(self) -> bool:
        return self.task in ("token_embed", "token_classify")

    @property
    def size(self) -> int:
        """The total length of the inputs, in characters or token ids."""
        if self.chat:
            return sum(len(message["content"]) for message in self.chat.messages)
        return sum(map(len, self.inputs))


@dataclass(frozen=True, slots=True)
class RerankRequest:
    """Asks for a score of each document's relevance to the query."""

    query: str
    documents: Sequence[str]
    truncate_tokens: int | None = None
    instruction: str | None = None
    tenant: Tenant = field(default_factory=Tenant)
    version: str = ""  # if given, only a worker with this version of the model may answer
    # If not 0, the query and each document are first cut to this many tokens.
    max_query_tokens: int = 0
    max_document_tokens: int = 0

    @property
    def size(self) -> int:
        """The total length in characters, counting query and instruction once per document."""
        shared = len(self.query) + len(self.instruction or "")
        return sum(shared + len(document) for document in self.documents)


@dataclass(frozen=True, slots=True)
class TokenizeRequest:
    """Asks for a text's `token_ids` and `pieces`, with no limit on length. No rows come back."""

    text: str
    add_special_tokens: bool = True
    tenant: Tenant = field(default_factory=Tenant)


EncoderRequest = EmbedRequest | RerankRequest | TokenizeRequest


@dataclass(frozen=True, slots=True)
class ForwardPass:
    """One batch that an encoder has run."""

    fill: float  # the share of the batch's capacity that held tokens
    duration_s: float


@dataclass(frozen=True, slots=True)
class Encoded:
    """The answer to an `EncoderRequest`."""

    # [inputs, dimensions], [documents, 1] or [all inputs' tokens, dimensions], in their order
    rows: NDArray[np.float32]
    tokens: int  # fed to the model: after truncation, special tokens included
    passes: Sequence[ForwardPass] = ()  # those run since the worker's last answer, for metrics
    token_ids: Sequence[Sequence[int]] = ()  # of each input; a link carries them only to tokenize
    pieces: Sequence[str] = ()  # of a tokenized text, as the vocabulary spells them
    version: str = ""  # of the model that answered; the router fills it in
    labels: Sequence[str] = ()  # what a classifier's columns stand for
    lengths: Sequence[int] = ()  # each input's number of rows, if there is a row for each token

    def by_input(self) -> list[NDArray[np.float32]]:
        """Return each input's row, or its `[tokens, dimensions]` if each token has a row."""
        if self.lengths:
            return np.split(self.rows, np.cumsum(self.lengths[:-1], dtype=int))
        return list(self.rows)


@dataclass(frozen=True, slots=True)
class EncoderStatus:
    """What an encoder worker can do, and how much it has queued."""

    backend: str
    reranks: bool
    max_input_tokens: int
    requests: int
    waiting_tokens: int
    version: str = ""  # the id of the worker's `ModelVersion`
    task: ModelTask = "embed"

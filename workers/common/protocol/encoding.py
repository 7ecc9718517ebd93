"""The requests and answers of an encoder worker, which tokenizes its inputs itself."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from .requests import Tenant


@dataclass(frozen=True, slots=True)
class EmbedRequest:
    """Asks for one vector for each input."""

    inputs: Sequence[str | Sequence[int]]  # all texts, or all token ids
    truncate_tokens: int | None = None  # -1 is the model's limit
    dimensions: int | None = None
    prompt_name: str | None = None  # None is the model's default prompt
    tenant: Tenant = field(default_factory=Tenant)

    @property
    def size(self) -> int:
        """The total length of the inputs, in characters or token ids."""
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

    rows: NDArray[np.float32]  # [inputs, dimensions] or [documents, 1], in the request's order
    tokens: int  # fed to the model: after truncation, special tokens included
    passes: Sequence[ForwardPass] = ()  # those run since the worker's last answer, for metrics
    token_ids: Sequence[Sequence[int]] = ()  # of each input; a link carries them only to tokenize
    pieces: Sequence[str] = ()  # of a tokenized text, as the vocabulary spells them
    version: str = ""  # of the model that answered; the router fills it in


@dataclass(frozen=True, slots=True)
class EncoderStatus:
    """What an encoder worker can do, and how much it has queued."""

    backend: str
    reranks: bool
    max_input_tokens: int
    requests: int
    waiting_tokens: int
    version: str = ""  # the id of the worker's `ModelVersion`

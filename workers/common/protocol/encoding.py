"""What an encoder worker is asked, and what it answers. It tokenizes for itself."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from .requests import Tenant


@dataclass(frozen=True, slots=True)
class EmbedRequest:
    inputs: Sequence[str | Sequence[int]]  # all texts, or all token ids
    truncate_tokens: int | None = None  # -1 is the model's limit
    dimensions: int | None = None
    prompt_name: str | None = None  # None is the model's default prompt
    tenant: Tenant = field(default_factory=Tenant)

    @property
    def size(self) -> int:
        """In characters or ids."""
        return sum(map(len, self.inputs))


@dataclass(frozen=True, slots=True)
class RerankRequest:
    query: str
    documents: Sequence[str]
    truncate_tokens: int | None = None
    instruction: str | None = None
    tenant: Tenant = field(default_factory=Tenant)
    version: str = ""  # if given, only a worker with this version of the model may answer

    @property
    def size(self) -> int:
        """In characters, counting the query and the instruction for each document."""
        shared = len(self.query) + len(self.instruction or "")
        return sum(shared + len(document) for document in self.documents)


@dataclass(frozen=True, slots=True)
class TokenizeRequest:
    """Answered with `token_ids` and `pieces`, however many, and no rows."""

    text: str
    add_special_tokens: bool = True
    tenant: Tenant = field(default_factory=Tenant)


EncoderRequest = EmbedRequest | RerankRequest | TokenizeRequest


@dataclass(frozen=True, slots=True)
class ForwardPass:
    fill: float  # the share of the batch's capacity that held tokens
    duration_s: float


@dataclass(frozen=True, slots=True)
class Encoded:
    rows: NDArray[np.float32]  # [inputs, dimensions] or [documents, 1], in the request's order
    tokens: int  # fed to the model: after truncation, special tokens included
    passes: Sequence[ForwardPass] = ()  # the worker's since its previous answer, for the metrics
    token_ids: Sequence[Sequence[int]] = ()  # each input's, as fed; on a link, only to tokenize
    pieces: Sequence[str] = ()  # of a tokenized text, as the vocabulary spells them
    version: str = ""  # of the model that answered; the router fills it in


@dataclass(frozen=True, slots=True)
class EncoderStatus:
    backend: str
    reranks: bool
    max_input_tokens: int
    requests: int
    waiting_tokens: int
    version: str = ""  # the id of its `ModelVersion`

"""What an encoder worker is asked, and what it answers. It tokenizes for itself."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class EmbedRequest:
    inputs: Sequence[str] | Sequence[Sequence[int]]
    truncate_tokens: int | None = None  # -1 is the model's limit
    dimensions: int | None = None


@dataclass(frozen=True, slots=True)
class RerankRequest:
    query: str
    documents: Sequence[str]
    truncate_tokens: int | None = None


EncoderRequest = EmbedRequest | RerankRequest


@dataclass(frozen=True, slots=True)
class Encoded:
    rows: NDArray[np.float32]  # [inputs, dimensions] or [documents, 1], in the request's order
    tokens: int  # fed to the model: after truncation, special tokens included

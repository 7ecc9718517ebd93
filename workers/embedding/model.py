"""A loaded embedder or reranker, from requests to rows of output."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate, chain

import numpy as np
import torch
from numpy.typing import NDArray

from ...kernels.interface import Kernels
from ..common.protocol.encoding import EmbedRequest, RerankRequest
from ..common.protocol.errors import InvalidRequest, RequestError
from ..models.checkpoint import Checkpoint, ModelError
from ..models.encoders.base import Segments
from ..models.encoders.families import family_of
from ..models.encoders.head import normalize
from ..models.encoders.recipe import read_recipe
from .inputs import EncoderInput, InputReader

Rows = NDArray[np.float32]  # [inputs, dimensions]: an embedding or a score for each input


class EncoderModel:
    """An encoder with its tokenizer and its head. Every method blocks."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        kernels: Kernels,
        batch_tokens: int,
        truncates: bool = False,
        max_tokens: int | None = None,
    ) -> None:
        recipe = read_recipe(checkpoint)
        if max_tokens and max_tokens > recipe.max_tokens:
            raise ModelError(
                f"max_context_tokens is {max_tokens}, but encoder {checkpoint.name!r} takes at "
                f"most {recipe.max_tokens}"
            )
        self.recipe = recipe = replace(recipe, max_tokens=max_tokens or recipe.max_tokens)
        self.reader = InputReader(
            checkpoint.tokenizer, recipe, checkpoint.config.vocab_size, truncates
        )
        capacity_tokens = max(batch_tokens, recipe.max_tokens)
        self.encoder = family_of(checkpoint)(checkpoint, kernels, capacity_tokens)

    def read(self, request: EmbedRequest | RerankRequest) -> list[EncoderInput]:
        """Check and tokenize a request, and return its inputs."""
        if isinstance(request, RerankRequest):
            return self.reader.read_pairs(request)
        max_dimensions = self.recipe.head.dimensions
        if request.dimensions is not None and not 1 <= request.dimensions <= max_dimensions:
            raise InvalidRequest(
                f"dimensions is {request.dimensions}, but this model gives 1 to {max_dimensions}.",
                "dimensions",
            )
        return self.reader.read_inputs(request)

    @torch.inference_mode()
    def run(self, items: Sequence[EncoderInput]) -> Rows:
        """Run one forward pass over the inputs, laid end to end, and return a row for each."""
        ids = [item.token_ids for item in items]
        segments = Segments(
            tokens=_int32_tensor(chain(*ids)),
            starts=_int32_tensor(accumulate(map(len, ids), initial=0)),
            type_starts=_int32_tensor(item.type_start for item in items),
        )
        head = self.recipe.head
        return head(self.encoder.forward(segments, head.first_only), segments.starts).numpy()

    def finish(self, request: EmbedRequest | RerankRequest, rows: Rows) -> Rows:
        """Cut the rows to the requested dimensions, and keep unit vectors normalized."""
        if not np.isfinite(rows).all():
            raise RequestError("The model's output is not finite; serve it with dtype float32.")
        if isinstance(request, RerankRequest) or request.dimensions in (None, rows.shape[1]):
            return rows
        kept = torch.from_numpy(rows[:, : request.dimensions]).double()
        return (normalize(kept) if self.recipe.head.normalizes else kept).float().numpy()


def _int32_tensor(values: Iterable[int]) -> torch.Tensor:
    return torch.from_numpy(np.fromiter(values, np.int32))

"""An encoder checkpoint, loaded: it reads requests and runs batches. Both calls block."""

from collections.abc import Sequence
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
from .inputs import InputReader, Item

Rows = NDArray[np.float32]


class EncoderModel:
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

    def read(self, request: EmbedRequest | RerankRequest) -> list[Item]:
        if isinstance(request, RerankRequest):
            return self.reader.read_pairs(request)
        most = self.recipe.head.dimensions
        if request.dimensions is not None and not 1 <= request.dimensions <= most:
            raise InvalidRequest(
                f"dimensions is {request.dimensions}, but this model gives 1 to {most}.",
                "dimensions",
            )
        return self.reader.read_inputs(request)

    @torch.inference_mode()
    def run(self, items: Sequence[Item]) -> Rows:
        """One forward pass, and a row for each item."""
        ids = [item.token_ids for item in items]
        columns = chain(*ids), accumulate(map(len, ids), initial=0), (i.type_start for i in items)
        segments = Segments(*(torch.from_numpy(np.fromiter(c, np.int32)) for c in columns))
        head = self.recipe.head
        return head(self.encoder.forward(segments, head.first_only), segments.starts).numpy()

    def finish(self, request: EmbedRequest | RerankRequest, rows: Rows) -> Rows:
        """Keep the dimensions that were asked for. A unit vector stays one."""
        if not np.isfinite(rows).all():
            raise RequestError("The model's output is not finite; serve it with dtype float32.")
        if isinstance(request, RerankRequest) or request.dimensions in (None, rows.shape[1]):
            return rows
        kept = torch.from_numpy(rows[:, : request.dimensions]).double()
        return (normalize(kept) if self.recipe.head.normalizes else kept).float().numpy()

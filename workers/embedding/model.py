"""A loaded encoder, from requests to rows of output."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ...kernels.interface import Kernels
from ..common.protocol.encoding import EmbedRequest, RerankRequest
from ..common.protocol.errors import InvalidRequest, RequestError
from ..models.checkpoint import Checkpoint, ModelError
from ..models.encoders.base import Segments
from ..models.encoders.families import family_of
from ..models.encoders.head import Step, identity, normalize
from ..models.encoders.recipe import read_recipe
from .inputs import EncoderInput, InputReader

Rows = NDArray[np.float32]  # [inputs or tokens, dimensions]

_MAX_TOKEN_NUMBERS = 2**24  # in the answer to a request for a row for each token


class OutputSpec(NamedTuple):
    """What is wanted of one input of a batch."""

    per_token: bool
    final_step: Step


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
        recipe = self.recipe
        max_dimensions = recipe.head.dimensions
        if request.task.replace("token_embed", "embed") != recipe.task:
            raise InvalidRequest(f"This model does not serve the task {request.task!r}.", "task")
        if request.task == "token_embed" and len(recipe.head.poolings) > 1:
            raise InvalidRequest(
                "This model joins several poolings, so it has no vector for a token.", "task"
            )
        if request.dimensions is not None and recipe.task != "embed":
            raise InvalidRequest("dimensions is for embeddings, not for labels.", "dimensions")
        if request.dimensions is not None and not 1 <= request.dimensions <= max_dimensions:
            raise InvalidRequest(
                f"dimensions is {request.dimensions}, but this model gives 1 to {max_dimensions}.",
                "dimensions",
            )
        items = self.reader.read_inputs(request)
        tokens = sum(len(item.token_ids) for item in items)
        if request.per_token and len(items) > 1 and tokens * max_dimensions > _MAX_TOKEN_NUMBERS:
            raise InvalidRequest(
                f"The inputs have {tokens} tokens, but a request for each token's output may have "
                f"at most {_MAX_TOKEN_NUMBERS // max_dimensions}. Send fewer inputs at once.",
                "input",
            )
        return items

    def output_for(self, request: EmbedRequest | RerankRequest) -> OutputSpec:
        recipe = self.recipe
        if isinstance(request, RerankRequest):
            return OutputSpec(False, recipe.pair_step)
        steps = {None: recipe.default_step, True: recipe.activation_step, False: identity}
        return OutputSpec(request.per_token, steps[request.use_activation])

    @torch.inference_mode()
    def run(self, items: Sequence[EncoderInput], outputs: Sequence[OutputSpec] = ()) -> list[Rows]:
        """Run one forward pass over the inputs, laid end to end.

        Returns each input's rows: one, or one for each token. `outputs` has an entry for each
        input, and by default each gets the model's usual row.
        """
        outputs = outputs or [OutputSpec(False, self.recipe.default_step)] * len(items)
        ids = [item.token_ids for item in items]
        starts = list(accumulate(map(len, ids), initial=0))
        segments = Segments(
            tokens=_int32_tensor(chain(*ids)),
            starts=_int32_tensor(starts),
            type_starts=_int32_tensor(item.type_start for item in items),
        )
        head = self.recipe.head
        first_only = head.first_only and not any(output.per_token for output in outputs)
        hidden = self.encoder.forward(segments, first_only)
        pooled: dict[Step, Rows] = {}  # all inputs' rows, after each final step that is wanted
        if steps := {output.final_step for output in outputs if not output.per_token}:
            rows = head(hidden if first_only else head.pool(hidden, segments))
            pooled = {step: step(rows).float().numpy() for step in steps}
        return [
            step(head(hidden[starts[index] : starts[index + 1]])).float().numpy()
            if per_token
            else pooled[step][index : index + 1]
            for index, (per_token, step) in enumerate(outputs)
        ]

    def finish(self, request: EmbedRequest | RerankRequest, parts: Sequence[Rows]) -> Rows:
        """Join the inputs' rows, cut them to the requested dimensions, and keep unit length."""
        rows = np.concatenate(parts)
        if not np.isfinite(rows).all():
            raise RequestError("The model's output is not finite; serve it with dtype float32.")
        if isinstance(request, RerankRequest) or request.dimensions in (None, rows.shape[1]):
            return rows
        kept = torch.from_numpy(rows[:, : request.dimensions]).double()
        normalizes = self.output_for(request).final_step is normalize
        return (normalize(kept) if normalizes else kept).float().numpy()


def _int32_tensor(values: Iterable[int]) -> torch.Tensor:
    return torch.from_numpy(np.fromiter(values, np.int32))

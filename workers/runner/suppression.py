"""Keeps the sampler from choosing the tokens that a model's generation config suppresses."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ...kernels.sampling import SamplingMetadata
from ..engine.step import SuppressedTokens
from ..models.checkpoint import Checkpoint, ModelError


def read_suppressed_tokens(checkpoint: Checkpoint, vocabulary: int) -> SuppressedTokens:
    """Return the tokens that the checkpoint's generation config suppresses.

    As in transformers and llama.cpp, an id outside the vocabulary is ignored.
    """

    def ids(field: str) -> frozenset[int]:
        listed = getattr(checkpoint.generation_config, field) or []
        if not isinstance(listed, list) or not all(isinstance(each, int) for each in listed):
            raise ModelError(
                f"model {checkpoint.name!r} has {field} {listed!r:.80}; it must list token ids"
            )
        return frozenset(each for each in listed if 0 <= each < vocabulary)

    return SuppressedTokens(ids("suppress_tokens"), ids("begin_suppress_tokens"))


class Suppression:
    """Masks the suppressed tokens' logits. It touches no others, and never waits for the device."""

    def __init__(self, tokens: SuppressedTokens, device: torch.device) -> None:
        always = sorted(tokens.always)
        at_start = sorted(tokens.at_start - tokens.always)
        self._tokens = torch.tensor(always + at_start, dtype=torch.int64, device=device)
        self._always, self._at_start = self._tokens.split([len(always), len(at_start)])

    @contextmanager
    def applied(self, logits: Tensor, metadata: SamplingMetadata, restore: bool) -> Iterator[None]:
        """Mask the logits. `restore` puts them back after, so logprobs stay the model's own."""
        original = logits.index_select(1, self._tokens) if restore else None
        logits.index_fill_(1, self._always, -math.inf)
        if len(self._at_start):
            cells = metadata.starts[:-1, None], self._at_start
            at_start = metadata.positions == metadata.prompt_lengths
            logits[cells] = logits[cells].masked_fill(at_start[:, None], -math.inf)
        yield
        if original is not None:
            logits.index_copy_(1, self._tokens, original)

"""Records a forward pass once for each shape, and replays it with no Python in between.

On a GPU a recording is a CUDA graph, and steps are padded to a few shapes, the buckets.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Self

from ...configs.engine import GraphSettings
from ..common.protocol.worker_info import Capacity
from ..engine.step import MAX_STEP_DRAFTS
from ..models.decoder import Decoder
from ..models.layers.base import ForwardBatch
from .inputs import Inputs, Shape

_EXACT_RECORDINGS = 256  # how many are kept, where there are no buckets
_COMMON_TOKENS = 8  # steps up to this size are recorded ahead, where there are no buckets
_MIN_GRAPH_TOKENS = 512  # the default buckets hold short prefills too, however small the batch


@dataclass(frozen=True)
class Buckets:
    """The shapes that steps are padded to, where recording is too slow to do for every shape."""

    sequences: Sequence[int]
    tokens: Sequence[int]

    @classmethod
    def of(cls, graphs: GraphSettings, max_sequences: int) -> Self:
        """Return the configured buckets. The defaults cover a full batch with its drafts."""
        if not graphs.enabled:
            return cls((), ())
        sequences = [2**power for power in range((max_sequences - 1).bit_length() + 1)]
        tokens = [1, 2, 4, 8, 16, 32, 48]
        while tokens[-1] < max(_MIN_GRAPH_TOKENS, max_sequences + MAX_STEP_DRAFTS):
            tokens.append(2 * tokens[-2])
        return cls(
            sequences if graphs.batch_sizes is None else graphs.batch_sizes,
            tokens if graphs.token_counts is None else graphs.token_counts,
        )

    def largest(self) -> "Buckets":
        """Return only the bucket that needs the most memory, if there is any."""
        return Buckets(sorted(self.sequences)[-1:], sorted(self.tokens)[-1:])

    def shapes(self, capacity: Capacity) -> list[Shape]:
        """Return the buckets, smallest first. None has more sequences than tokens."""
        tokens = {min(count, capacity.step_tokens) for count in self.tokens}
        sequences = {min(count, capacity.sequences) for count in self.sequences}
        return sorted({Shape(t, min(s, t)) for t in tokens for s in sequences})


class Replays:
    """The recorded passes. A step beyond the largest bucket, if there are any, runs unrecorded."""

    def __init__(
        self,
        decoder: Decoder,
        inputs: Inputs,
        run_layers: Callable[[ForwardBatch], None],
        capacity: Capacity,
        buckets: Buckets | None,
    ) -> None:
        self._decoder = decoder
        self._inputs = inputs
        self._run_layers = run_layers
        self._capacity = capacity
        self.shapes = None if buckets is None else buckets.shapes(capacity)
        self._recorded = lru_cache(None if buckets else _EXACT_RECORDINGS)(self._record)

    def use(self, decoder: Decoder, run_layers: Callable[[ForwardBatch], None]) -> None:
        """Run another decoder from now on. The recordings are dropped, as they hold the weights."""
        self._recorded.cache_clear()
        self._decoder = decoder
        self._run_layers = run_layers

    def release(self) -> None:
        """Let go of the decoder's weights. Nothing can run until `use` is called."""
        self._recorded.cache_clear()
        del self._decoder, self._run_layers

    def record_buckets(self, adapters: bool) -> None:
        """Record every bucket and compile for the largest step, so that no request waits for it."""
        if self.shapes is None:
            for tokens in range(1, 1 + min(_COMMON_TOKENS, self._capacity.step_tokens)):
                self._recorded(self.fit(tokens, 1, adapters=False))
            return
        # A step of nothing but padding is also such a step for every smaller shape.
        largest = Shape(self._capacity.step_tokens, self._capacity.sequences)
        self._inputs.fill((), largest, [])
        self._inputs.staging.upload()
        _, run_largest = self.unrecorded(Shape(largest.tokens, 1, adapters))
        run_largest()
        for shape in reversed(self.shapes):  # smaller shapes reuse the scratch of larger ones
            for with_adapters in {False, adapters}:
                self._recorded(shape._replace(adapters=with_adapters))
        self._inputs.staging.download("tokens", 0).wait()  # waits for the device

    def fit(self, tokens: int, sequences: int, adapters: bool) -> Shape:
        """Return the shape that a step of this size is padded to."""
        if self.shapes is None:  # padding with empty sequences is free, and saves recordings
            return Shape(tokens, min(tokens, self._capacity.sequences), adapters)
        for shape in self.shapes:
            if shape.tokens >= tokens and shape.sequences >= sequences:
                return Shape(shape.tokens, shape.sequences, adapters)
        return Shape(tokens, sequences, adapters)

    def prepare(self, shape: Shape) -> tuple[ForwardBatch, Callable[[], None]]:
        """Return the batch of that shape, and a function that runs the layers on it.

        Recording may run the layers, so call this after `Inputs.fill` and before `embed`.
        """
        if self.shapes is None or shape._replace(adapters=False) in self.shapes:
            return self._recorded(shape)
        batch = self._inputs.batch(shape, used_once=True)
        return batch, partial(self._run_layers, batch)

    def unrecorded(self, shape: Shape) -> tuple[ForwardBatch, Callable[[], None]]:
        """Like `prepare`, but the function launches each kernel itself."""
        batch = self._inputs.batch(shape)
        return batch, partial(self._run_layers, batch)

    def _record(self, shape: Shape) -> tuple[ForwardBatch, Callable[[], None]]:
        batch, launches = self.unrecorded(shape)
        return batch, self._decoder.kernels.record(launches)

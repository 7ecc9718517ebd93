"""A loaded language model and its forward pass, over flat, unpadded tokens."""

import logging
import time
from collections.abc import Iterator, Sequence
from copy import deepcopy

import torch
from torch import Tensor
from tqdm import tqdm

from ...kernels.exchange import Exchange
from ...kernels.interface import Kernels, PagedKV
from ...kernels.recurrent import RecurrentMetadata, RecurrentState
from .heads.attached import AttachedHead, Tap, taps_among
from .heads.base import Head
from .layers.base import Forward, ForwardBatch, Workspace
from .layers.layer import Layer
from .layout import CacheLayout
from .loading.source import WeightSource
from .spec import ModelSpec

logger = logging.getLogger(__name__)

_PROGRESS_S = 10  # the time between log lines while layers load


class Decoder:
    """A `ModelSpec` with its weights loaded on a back end.

    A step calls `embed`, `run_layers` and `logits`. Activations live in buffers that never move, so
    `run_layers` can be recorded once and replayed.
    """

    head: AttachedHead | None = None
    _taps: Sequence[Tap] = ()

    def __init__(
        self,
        model: ModelSpec,
        source: WeightSource,
        kernels: Kernels,
        step_tokens: int,
        exchange: Exchange | None = None,
    ) -> None:
        """Load the weights, and allocate activations for steps of up to `step_tokens` tokens.

        Given an `exchange`, this is one tensor-parallel rank's slice of `model`.
        """
        model = model.slice_of(exchange.rank) if exchange else model
        self.model = model
        self.kernels = kernels
        self.exchange = exchange
        self.layout = CacheLayout.of(model.caches, scaled=kernels.cache_dtype == torch.int8)
        self.states = model.states
        # The weights go into copies, so that holding the description holds no memory.
        self.embeddings = deepcopy(model.embeddings)
        self.final_norm = deepcopy(model.final_norm)
        self.layers = [deepcopy(layer) for layer in model.layers]

        workspace = self.workspace = Workspace(kernels, step_tokens, model.context_tokens, exchange)
        # [step tokens, hidden size].
        self.residual = workspace.scratch("residual", model.hidden_size)
        self.hidden = workspace.scratch("hidden", model.hidden_size)  # [step tokens, hidden size]
        self.embeddings.load(source, workspace)
        is_follower = exchange is not None and exchange.rank.index > 0
        layers = self.layers if is_follower else _with_progress(self.layers, source.name)
        for layer in layers:
            layer.load(source, workspace)
        self.final_norm.load(source, workspace)

    def attach_head(self, source: WeightSource) -> None:
        """Load the model's drafting head. Call this before a cache is sized or allocated."""
        head = self._slice_of_head()
        self.head = AttachedHead(head, source, self)
        self.layout = self.head.layout
        self._taps = taps_among(head, head.taps, self.workspace)

    def block_bytes(self, block_size: int) -> int:
        return self.layout.block_values(block_size) * self.kernels.cache_dtype.itemsize

    def allocate_cache(self, blocks: int, block_size: int) -> Tensor:
        """Allocate the KV pool, as `[levels, blocks, values]`."""
        layout = self.layout
        return self.kernels.allocate_cache(layout.depth, blocks, block_size, layout.level_values)

    def allocate_states(self, slots: int, log_rows: int) -> RecurrentState:
        """Allocate the recurrent state, as `[slots or log rows, recurrent layers, values]`."""
        states = self.states
        allocate = self.kernels.allocate_states
        return RecurrentState(
            allocate(slots, states.depth, states.state_values),
            allocate(log_rows, states.depth, states.log_values),
        )

    def embed(self, tokens: Tensor) -> None:
        """Write the embeddings of `tokens` to the first rows of `residual`."""
        self.embeddings.embed(tokens, self.residual[: len(tokens)])

    def run_layers(
        self, batch: ForwardBatch, cache: Tensor, memory: RecurrentState | None = None
    ) -> None:
        """Run all layers on the embeddings in `residual`, leaving normed states in `hidden`.

        `cache` is the KV pool, and `memory` holds the state of any recurrent layers.
        """
        pages = [each.for_one_pass() for each in batch.pages]

        def kv(layer: int) -> tuple[Tensor, PagedKV]:
            group = self.layout.locations[layer].group
            return self.layout.layer_cache(cache, layer), pages[group]

        def state(layer: int) -> tuple[RecurrentState, RecurrentMetadata]:
            assert memory and batch.recurrent_metadata
            level = self.states.levels[layer]
            layer_state = RecurrentState(memory.slots[:, level], memory.log[:, level])
            return layer_state, batch.recurrent_metadata

        residual = self.residual[: len(batch.tokens)]
        hidden = self.hidden[: len(batch.tokens)]
        forward = Forward(self.kernels, batch, kv, state, residual, hidden, exchange=self.exchange)
        for index, layer in enumerate(self.layers):
            self._tap(index, forward)
            layer.run(forward)
        self._tap(len(self.layers), forward)
        self.final_norm.read_residual(forward)
        if self.head:
            self.head.store(batch, cache)

    def logits(self, states: Tensor, out: Tensor) -> None:
        """Project `states`, `[rows, hidden size]`, to logits in `out`, `[rows, vocabulary]`."""
        self.embeddings.logits(states, out, self.kernels)

    def _slice_of_head(self) -> Head:
        assert self.model.head
        head = deepcopy(self.model.head.head)
        if self.exchange:
            head.split(self.exchange.rank)
        return head

    def _tap(self, layer: int, forward: Forward) -> None:
        for tap in self._taps:
            if tap.layer == layer:
                tap.keep(forward)


def _with_progress(layers: Sequence[Layer], name: str) -> Iterator[Layer]:
    """Yield the layers, showing a progress bar on a terminal and now and then a log line."""
    next_log_at = 0.0
    for done, layer in enumerate(tqdm(layers, f"Loading {name}", unit="layer", disable=None)):
        if time.monotonic() > next_log_at:
            next_log_at = time.monotonic() + _PROGRESS_S
            logger.info("loading %s: layer %d of %d", name, done + 1, len(layers))
        yield layer

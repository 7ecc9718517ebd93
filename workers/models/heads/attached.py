"""A loaded head, and its place in the KV blocks of its target."""

from collections.abc import Container
from dataclasses import replace
from typing import NamedTuple, NoReturn, Protocol

import torch
from torch import Tensor

from ....kernels.drafting import locate_tokens
from ....kernels.exchange import Exchange
from ....kernels.interface import Kernels, PagedKV
from ..layers.base import Forward, ForwardBatch, Workspace
from ..layers.embeddings import Embeddings
from ..layout import CacheLayout, stored_values
from ..loading.source import WeightSource
from ..spec import ModelSpec
from .base import Head, HeadForward

# In the cache's layout, the head's parts have numbers that no layer of a target has.
_TAIL = -1
_FIRST_LAYER = -2
_SMALLEST_BLOCK = 16  # in tokens; the layout gives each token a share of the tail


def layout_with(head: Head, layout: CacheLayout, kernels: Kernels) -> CacheLayout:
    """Return a target's layout, with its blocks widened for the head's KV and its tails."""
    scaled = kernels.cache_dtype == torch.int8
    widths = {
        _FIRST_LAYER - layer: stored_values(spec, scaled) for layer, spec in head.caches.items()
    }
    tail_values = head.tail_width * kernels.dtype.itemsize // kernels.cache_dtype.itemsize
    widths[_TAIL] = -(-tail_values // _SMALLEST_BLOCK)
    return layout.widened(widths)


def taps_among(head: Head, layers: Container[int], workspace: Workspace) -> list["Tap"]:
    """Return the head's taps of these layers of its target. The head need not be loaded."""
    buffers = head.tapped_buffer(workspace).split(head.target_size, 1)
    return [Tap(layer, buffers[index]) for index, layer in enumerate(head.taps) if layer in layers]


class Tap(NamedTuple):
    """Keeps the residual that enters one of the target's layers, for the head to read."""

    layer: int
    buffer: Tensor

    def keep(self, forward: Forward) -> None:
        pending = forward.hidden if forward.residual_pending else None
        out = self.buffer[: len(forward.residual)]
        forward.kernels.add_scaled(forward.residual, 1, out, pending)


class Target(Protocol):
    """What a head uses of the decoder that it drafts for."""

    model: ModelSpec
    kernels: Kernels
    exchange: Exchange | None
    workspace: Workspace
    embeddings: Embeddings
    layout: CacheLayout
    hidden: Tensor


class AttachedHead:
    """Loads a rank's slice of a head beside a decoder, which then takes this `layout`."""

    def __init__(self, head: Head, source: WeightSource, decoder: Target) -> None:
        kernels = decoder.kernels
        self.module = head
        head.load(source, decoder.workspace)
        self._kernels = kernels
        self._exchange = decoder.exchange
        self._embeddings = decoder.embeddings
        self._target_hidden = decoder.hidden
        self.layout = layout_with(head, decoder.layout, kernels)
        # Under M-RoPE a batch's positions are rows of the target's tables, so the head has its own.
        use = decoder.model.image_use
        self._positions = None
        if use and use.rotary_axes:
            self._positions = torch.zeros(
                len(head.hidden), dtype=torch.int32, device=kernels.device
            )

    def store(self, batch: ForwardBatch, cache: Tensor) -> None:
        """Write the head's part of the blocks, after the target's layers have run on `batch`."""
        if self._positions is not None:
            pages, positions = batch.pages[0], self._positions[: len(batch.tokens)]
            self._kernels.call(lambda: positions.copy_(locate_tokens(pages, len(positions))[1]))
            batch = replace(batch, positions=positions)
        self.module.store(self.forward(batch, cache))

    def tails(self, cache: Tensor) -> Tensor:
        """Return a view of every block's tail."""
        tails = self.layout.layer_cache(cache, _TAIL)
        return tails.view(self._kernels.dtype)[:, : self.module.tail_width]

    def features(self, tokens: int) -> Tensor:
        """Return what `store` made the tails from, for the last step's first `tokens` tokens."""
        return self.module.features(self._target_hidden[:tokens])

    def forward(self, batch: ForwardBatch, cache: Tensor) -> HeadForward:
        """Return the state for one pass of the head over `batch`. Adapters leave a head alone."""
        head, layout, tokens = self.module, self.layout, len(batch.tokens)

        def kv(layer: int) -> tuple[Tensor, PagedKV]:
            key = _FIRST_LAYER - layer if head.caches else layer
            pages = replace(batch.pages[layout.locations[key].group], host_sizes=None, plans=None)
            return layout.layer_cache(cache, key), head.pages_for(layer, pages)

        return HeadForward(
            self._kernels,
            replace(batch, adapters=None),
            kv,
            _no_state,
            head.residual[:tokens],
            head.hidden[:tokens],
            exchange=self._exchange,
            embeddings=self._embeddings,
            target_hidden=self._target_hidden[:tokens],
            tails=self.tails(cache),
        )


def _no_state(layer: int) -> NoReturn:
    raise AssertionError("a head has no recurrent layers")

"""Heads that draft one token in each pass, from the last token and the features before it."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Protocol

from torch import Tensor

from ....kernels.interface import PagedKV
from ..layers.base import Workspace
from ..loading.source import WeightSource
from .base import Head, HeadForward
from .parts import KvWriter


class OutputLayer(Protocol):
    def score(self, states: Tensor, forward: HeadForward, out: Tensor) -> None:
        """Write the logits that follow `states`, over the target's vocabulary."""


@dataclass(kw_only=True)
class ChainHead(Head):
    """The first pass reads the target's features, and each pass leaves features for the next.

    A token and the features of the token before it give the KV in the token's own slot. Slot 0 has
    no such pair, so attention skips it.
    """

    # Whether each pass runs one position later than the last, and stores KV there.
    advances: ClassVar[bool] = True

    output: OutputLayer

    def __post_init__(self) -> None:
        # If only the first sublayer attends, the KV needs nothing but the head's inputs.
        attentions = self.attentions
        first_only = len(attentions) == 1 and attentions[0] is self.layers[0].branches[0].sublayer
        self.kv_writer = KvWriter.of(attentions[0]) if first_only and self.caches else None

    @property
    def tail_width(self) -> int:
        return self.target_size

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        super().load(source, workspace)
        # For each token of a pass, the features of the token before it.
        self.previous = workspace.scratch("head_previous", self.tail_width)

    def pages_for(self, layer: int, pages: PagedKV) -> PagedKV:
        return replace(super().pages_for(layer, pages), first=1)

    def store(self, forward: HeadForward) -> None:
        previous = self.previous[: len(forward.hidden)]
        features = self.features(forward.target_hidden)
        forward.kernels.shift_features(features, forward.tails, forward.batch.pages[0], previous)
        if self.kv_writer:
            self._combine(previous, forward)
            self.kv_writer.run(self._attention_input(forward), forward)
        elif self.caches:
            self.run(forward)

    def run(self, forward: HeadForward) -> None:
        previous = self.previous[: len(forward.hidden)]
        forward.residual_pending = False
        self._combine(previous, forward)
        self._run_layers(forward)
        self._feed_back(forward, previous)

    def score(
        self, depth: int, depths: int, previous: Tensor, forward: HeadForward, out: Tensor
    ) -> None:
        self.output.score(forward.hidden[: len(out)], forward, out)

    @abstractmethod
    def _combine(self, previous: Tensor, forward: HeadForward) -> None:
        """Make the first layer's input from the batch's tokens and the `previous` features."""

    def _attention_input(self, forward: HeadForward) -> Tensor:
        return self.layers[0].branches[0].norm.read_residual(forward)

    def _feed_back(self, forward: HeadForward, out: Tensor) -> None:
        """Write the features that the next pass reads."""
        forward.kernels.add_scaled(forward.hidden, 1, out)

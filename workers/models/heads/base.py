"""The interface of a drafting head. The model that it drafts for is its *target*."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from ....kernels.choice import leave_cores_to
from ....kernels.interface import PagedKV
from ..checkpoint import Checkpoint
from ..layers.base import Forward, Module, Workspace
from ..layers.embeddings import Embeddings
from ..layers.layer import Layer
from ..layers.mixers.attention import Attention
from ..layers.norm import RmsNorm
from ..layout import CacheSpec
from ..loading.source import WeightSource


@dataclass(kw_only=True)
class HeadForward(Forward):
    """One pass of a head. `residual` and `hidden` are the head's own."""

    embeddings: Embeddings  # the target's
    target_hidden: Tensor  # the target's output for the step's tokens, after its final norm
    tails: Tensor  # [blocks, `Head.tail_width`], which kernels/drafting.py explains


@dataclass(kw_only=True)
class Head(Module, ABC):
    """A few layers that guess the target's next tokens.

    `store` runs in every step of the target, and leaves in the step's blocks all that drafting
    needs. A head therefore keeps nothing for a sequence, and whatever moves a block moves its part.
    To draft, a runner calls `run` and then `score` for each depth, and samples in between.
    """

    kind: ClassVar[str]  # as `speculation.drafter` and the metrics name it
    drafts_in_one_pass: ClassVar[bool] = False  # whether `run` serves all depths at once

    layers: tuple[Layer, ...]
    final_norm: RmsNorm
    target_size: int  # the target's hidden size
    # The target's layers whose inputs the head reads. Its number of layers names the last output.
    taps: tuple[int, ...] = ()

    @property
    def tail_width(self) -> int:
        """The size of the features that each block keeps of its last token."""
        return 0

    @property
    def pass_tokens(self) -> int:
        """The number of tokens that `run` takes for each sequence."""
        return 1

    @property
    def max_drafts(self) -> int | None:
        """The most drafts that the head can make for a sequence at once, if there is a limit."""
        return None

    @property
    def attentions(self) -> list[Attention]:
        modules = (module for layer in self.layers for module in layer.modules())
        return [module for module in modules if isinstance(module, Attention)]

    @property
    def caches(self) -> dict[int, CacheSpec]:
        """What each of the head's layers stores for a token, by `Attention.layer`."""
        return {each.layer: each.cache for each in self.attentions if each.cache}

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        super().load(source, workspace)
        self.residual = workspace.scratch("head_residual", self.final_norm.size)
        self.hidden = workspace.scratch("head_hidden", self.final_norm.size)
        self.tapped = self.tapped_buffer(workspace)
        leave_cores_to(workspace.kernels.name)  # Drafting has a few small torch operations.

    def tapped_buffer(self, workspace: Workspace) -> Tensor:
        """Return the buffer that has the inputs of the layers in `taps`, side by side."""
        return workspace.scratch("head_tapped", len(self.taps) * self.target_size)

    def pages_for(self, layer: int, pages: PagedKV) -> PagedKV:
        """Return what one of the head's layers sees of the cache group that holds its KV."""
        windows = filter(None, (pages.window, self.caches[layer].window))
        return replace(pages, window=min(windows, default=None), lookahead=None)

    def pass_input(self, newest: np.ndarray) -> np.ndarray:
        """Return the tokens that `run` first takes, given each sequence's newest token."""
        return newest

    def features(self, target_hidden: Tensor) -> Tensor:
        """Return the features from which `store` takes the tails, given the target's output."""
        return target_hidden

    @abstractmethod
    def store(self, forward: HeadForward) -> None:
        """Write the head's KV for the tokens that the target has just run. This is recorded."""

    @abstractmethod
    def run(self, forward: HeadForward) -> None:
        """Run the layers on the batch's tokens, into `forward.hidden`. This is recorded."""

    @abstractmethod
    def score(
        self, depth: int, depths: int, previous: Tensor, forward: HeadForward, out: Tensor
    ) -> Tensor | None:
        """Write the logits of each sequence's draft number `depth`, of `depths`, counted from 0.

        `previous` has the token before each draft, and `out` is `[sequences, target vocabulary]`. A
        head that estimates each draft's chance of acceptance returns that.
        """

    def _run_layers(self, forward: HeadForward) -> None:
        for layer in self.layers:
            layer.run(forward)
        self.final_norm.read_residual(forward)


@dataclass(frozen=True)
class HeadSpec:
    """A head without its weights, and where those are."""

    head: Head
    checkpoint: Checkpoint
    # For a head inside its target's checkpoint, what precedes the names of its tensors.
    prefix: str | None = None
    layer_config: Any = None  # for a head in a GGUF file of its own, its layers' config
    optional: bool = field(default=False, kw_only=True)  # the target is served even if it fails

    @property
    def identity(self) -> str:
        """Whatever decides the head's part of a block, beyond the target's version."""
        if self.prefix is not None:
            return self.head.kind
        return f"{self.head.kind} {self.checkpoint.version.id}"

"""Cuts a decoder into pipeline stages, each of which holds a run of its layers.

All stages use the same block tables and state slots. A stage stores only its own layers there, in
blocks and slots that are as large as those of the stage that needs the most. A drafting head lives
in the last stage.
"""

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass, replace
from itertools import accumulate
from math import prod

import torch
from torch import Tensor

from ...kernels.exchange import Exchange
from ...kernels.interface import Kernels
from .checkpoint import ModelError
from .decoder import Decoder
from .generic.spec import GenericSpec
from .heads.attached import layout_with, taps_among
from .layers.base import Forward, Shapes, Workspace
from .layers.layer import Layer
from .layers.mixers.attention import Attention
from .layers.norm import RmsNorm
from .layers.per_layer import PerLayerGate, PerLayerInputs
from .layout import CacheLayout, StateLayout
from .loading.source import WeightSource
from .spec import ModelSpec

# The output layer runs for every token of a decoding step, and for hardly any of a prompt.
_OUTPUT_LAYER_USE = 0.5


@dataclass(frozen=True)
class Stage:
    """One stage of a pipeline."""

    index: int
    edges: tuple[int, ...]  # the first layer of every stage, and then the number of layers

    @property
    def layers(self) -> range:
        return range(self.edges[self.index], self.edges[self.index + 1])

    @property
    def is_first(self) -> bool:
        return self.index == 0

    @property
    def is_last(self) -> bool:
        return self.index == len(self.edges) - 2

    def part_of(self, model: ModelSpec) -> ModelSpec:
        """Return the model without other stages' weights. Its layers keep their numbers."""
        first = self.layers.start
        layers = [
            layer if index in self.layers else Layer() for index, layer in enumerate(model.layers)
        ]
        if first and model.layers[first - 1].leaves_residual_pending:
            layers[first - 1] = _PendingOutput()
        embeddings = replace(
            model.embeddings,
            has_input=self.is_first,
            has_output=self.is_last,
            lends_input=self.is_last and model.head is not None,
        )
        return replace(
            model,
            embeddings=embeddings,
            layers=tuple(layers),
            final_norm=model.final_norm if self.is_last else _NoNorm("", 0, 0),
        )

    def cache_layout(self, whole: CacheLayout) -> CacheLayout:
        """Return where each layer lies in its own stage's blocks. The cache groups stay the same.

        Each stage spreads its layers of a window over all the groups that have that window.
        """
        # For each stage and window, the position of each level of `whole` that the stage uses.
        stacks: dict[tuple[int, int | None], dict[tuple[int, int], int]] = {}
        positions = {}
        for layer, (group, level, _, _) in whole.locations.items():
            stack = stacks.setdefault((self._stage_of(layer), whole.windows[group]), {})
            positions[layer] = stack.setdefault((group, level), len(stack))
        groups = Counter(whole.windows)
        depths = [-(-len(stack) // groups[window]) for (_, window), stack in stacks.items()]
        depth = max(depths, default=0)
        locations = {}
        for layer, location in whole.locations.items():
            first_group = whole.windows.index(whole.windows[location.group])
            groups_before, level = divmod(positions[layer], depth)
            locations[layer] = location._replace(group=first_group + groups_before, level=level)
        return replace(whole, depth=depth, locations=locations)

    def state_layout(self, whole: StateLayout) -> StateLayout:
        """Return where each recurrent layer lies in its own stage's slots."""
        stages = list(map(self._stage_of, whole.levels))
        levels = {
            layer: stages[:index].count(stages[index]) for index, layer in enumerate(whole.levels)
        }
        return replace(whole, levels=levels)

    def _stage_of(self, layer: int) -> int:
        return bisect_right(self.edges, layer) - 1


def cut_into_stages(model: ModelSpec, count: int, name: str) -> list[Stage]:
    """Return `count` stages of about equal work, or raise `ModelError` if that is too many."""
    if isinstance(model, GenericSpec):
        model.refuse(name, f"pipeline_parallel_size {count}")
    cuts = possible_cuts(model)
    if count > len(cuts) + 1:
        raise ModelError(
            f"pipeline_parallel_size is {count}, but the {len(model.layers)} layers of model "
            f"{name!r} make at most {len(cuts) + 1} stages"
        )
    work = [float(_multiplied_weights(layer)) for layer in model.layers]
    work[-1] += _OUTPUT_LAYER_USE * model.embeddings.own_tokens * model.hidden_size
    before = [0.0, *accumulate(work)]
    # By the end of the stages so far: their work, the largest first, and their edges.
    best: dict[int, tuple[list[float], tuple[int, ...]]] = {0: ([], (0,))}
    for _ in range(count):
        best = {
            end: min(
                (sorted([*loads, before[end] - before[start]], reverse=True), (*edges, end))
                for start, (loads, edges) in best.items()
                if start < end
            )
            for end in (*cuts, len(work))
            if end > min(best)
        }
    _, edges = best[len(work)]
    return [Stage(index, edges) for index in range(count)]


def possible_cuts(model: ModelSpec) -> list[int]:
    """Return the layers with which a stage other than the first may begin.

    A layer that reads another layer's KV stays with that layer, and so does a head that has no KV
    of its own. The layers that add image features to their outputs stay with the embeddings.
    """
    deepstack_layers = model.image_use.deepstack_layers if model.image_use else 0
    cuts = set(range(max(1, deepstack_layers), len(model.layers)))
    for index, layer in enumerate(model.layers):
        for module in layer.modules():
            if isinstance(module, Attention):
                cuts -= set(range(module.layer + 1, index + 1))
    if model.head and not model.head.head.caches:
        for attention in model.head.head.attentions:
            cuts -= set(range(attention.layer + 1, len(model.layers)))
    return sorted(cuts)


def _multiplied_weights(layer: Layer) -> int:
    """Count a layer's weights, apart from a table in which it only looks up rows."""
    tables = [each for each in layer.modules() if isinstance(each, PerLayerInputs)]
    looked_up = sum(table.vocabulary * table.width for table in tables)
    return sum(map(prod, layer.weight_shapes().values())) - looked_up


class _PendingOutput(Layer):
    """Stands for the previous stage's last layer, whose output has yet to join the residual."""

    def run(self, forward: Forward) -> None:
        forward.residual_pending = True


class _NoNorm(RmsNorm):
    """Takes the place of the final norm in every stage but the last."""

    def weight_shapes(self) -> Shapes:
        return {}

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        pass

    def read_residual(self, forward: Forward) -> Tensor:
        return forward.hidden


class StageDecoder(Decoder):
    """The decoder of one stage. Its `model` describes all layers, but only its own are loaded.

    A stage hands on the residual and any pending output unadded, since the next norm rounds their
    sum in its own way.
    """

    def __init__(
        self,
        model: ModelSpec,
        source: WeightSource,
        kernels: Kernels,
        step_tokens: int,
        exchange: Exchange | None = None,
        *,
        stage: Stage,
    ) -> None:
        super().__init__(stage.part_of(model), source, kernels, step_tokens, exchange)
        self.stage = stage
        self.model = model.slice_of(exchange.rank) if exchange else model
        scaled = kernels.cache_dtype == torch.int8
        self.layout = stage.cache_layout(CacheLayout.of(self.model.caches, scaled))
        self.states = stage.state_layout(self.model.states)
        self._inputs = [] if stage.is_first else self._crossing(stage.layers.start)
        self._outputs = [] if stage.is_last else self._crossing(stage.layers.stop)
        self._allocate_received()

    def attach_head(self, source: WeightSource) -> None:
        """Load the head in the last stage. The others hand on the layers' inputs that it reads."""
        stage, head = self.stage, self._slice_of_head()
        if stage.is_last:
            super().attach_head(source)
        else:
            self.layout = layout_with(head, self.layout, self.kernels)
        own_layers = range(stage.layers.start, stage.layers.stop + stage.is_last)
        self._taps = taps_among(head, own_layers, self.workspace)
        earlier = taps_among(head, range(own_layers.start), self.workspace)
        self._inputs += [tap.buffer for tap in earlier]
        if not stage.is_last:
            handed_on = taps_among(head, range(own_layers.stop), self.workspace)
            self._outputs += [tap.buffer for tap in handed_on]
        self._allocate_received()

    def embed(self, tokens: Tensor) -> None:
        """Fill the first layer's inputs, from the embeddings or else from `received`."""
        if self.stage.is_first:
            super().embed(tokens)
            return
        parts = self.received[: len(tokens)].split(self._input_widths, 1)
        for buffer, part in zip(self._inputs, parts, strict=True):
            buffer[: len(tokens)] = part

    def activations(self, tokens: int) -> Tensor:
        """Return a copy of what the next stage needs of the last pass, for its `received`."""
        return torch.cat([buffer[:tokens] for buffer in self._outputs], 1)

    def logits(self, states: Tensor, out: Tensor) -> None:
        if self.stage.is_last:
            super().logits(states, out)
        else:  # Only the steps of a start ask for them.
            out.zero_()

    def _allocate_received(self) -> None:
        """Make the buffer for what the previous stage hands on.

        The steps that a start runs on each rank alone, to check and time its kernels, find these
        random values.
        """
        self._input_widths = [buffer.shape[1] for buffer in self._inputs]
        size = self.workspace.step_tokens, sum(self._input_widths)
        noise = torch.randn(size, generator=torch.Generator().manual_seed(0))
        self.received = noise.to(self.kernels.device, self.kernels.dtype)

    def _crossing(self, cut: int) -> list[Tensor]:
        """Return the buffers that hold a pass's state just before the layer `cut`."""
        buffers = [self.residual]
        if self.model.layers[cut - 1].leaves_residual_pending:
            buffers.append(self.hidden)
        for module in self.layers[self.stage.layers.start].modules():
            if isinstance(module, PerLayerGate):
                buffers.append(module.inputs_from(cut))
        return buffers

"""A `Decoder` whose layers are transformers' modules, on our matmuls and paged attention."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from ....kernels.choice import leave_cores_to
from ....kernels.interface import Kernels
from ....kernels.recurrent import RecurrentState
from ..checkpoint import Checkpoint
from ..decoder import Decoder
from ..layers.base import ForwardBatch, Workspace
from ..layout import CacheLayout
from ..loading.packer import Packer
from . import flat
from .experts import PackedExperts
from .fused import fuse
from .handles import WeightHandle, replace_parameters
from .invariance import with_whole_vectors
from .loading import load_model, plain_logits
from .packed import PackedWeight, paged_attention
from .spec import GenericSpec
from .tape import Buffers, RecurringPass, launch

_TAPED_TOKENS = 128  # larger steps seldom recur, and their matmuls outweigh the modules' Python
_SAMPLE_SHAPE = 2, 24  # the sequences and tokens that transformers' own pass is run on


class GenericDecoder(Decoder):
    """A `GenericSpec` with its weights loaded on a back end.

    `sample` holds some tokens and transformers' logits for them, to verify this decoder against.
    """

    model: GenericSpec

    def __init__(
        self, checkpoint: Checkpoint, model: GenericSpec, kernels: Kernels, step_tokens: int
    ) -> None:
        self.model = model
        self.kernels = kernels
        self.exchange = None
        self.layout = CacheLayout.of(model.caches, scaled=kernels.cache_dtype == torch.int8)
        self.states = model.states
        self.layers = []
        workspace = Workspace(kernels, step_tokens, model.context_tokens)
        self.residual = self.hidden = workspace.scratch("hidden", model.hidden_size)

        modules = load_model(checkpoint, kernels.weight_dtype)
        self._widen_small_tensors(modules)
        flat.pin_long_rotaries(modules, model.context_tokens)
        tokens = self._sample_tokens(modules)
        self.sample = tokens, plain_logits(modules, tokens)
        self._pack(modules)
        if kernels.name == "cpu":
            for module in map(modules.get_submodule, model.padded_modules):
                module.forward = partial(with_whole_vectors, module.forward)
            fuse(modules, kernels)
        self._buffers = Buffers()
        self._flat = flat.FlatModel(modules)
        weakref.finalize(self, _release, modules).atexit = False

    def embed(self, tokens: Tensor) -> None:
        """Do nothing, since the modules embed the tokens themselves."""

    def run_layers(
        self, batch: ForwardBatch, cache: Tensor, memory: RecurrentState | None = None
    ) -> None:
        self.kernels.call(self.forward_pass(batch, cache))

    def forward_pass(self, batch: ForwardBatch, cache: Tensor) -> Callable[[], None]:
        """Return a function that runs the modules on whatever the batch's tensors then hold."""
        run = partial(self._run_modules, batch, cache)
        if self.kernels.name != "cpu" or len(batch.tokens) > _TAPED_TOKENS:
            return run
        return RecurringPass(run, self.kernels, self._buffers)

    def logits(self, states: Tensor, out: Tensor) -> None:
        if self._has_plain_output:
            weight: Any = self._flat.output_layer.weight
            self.kernels.linear(states, weight.operations.matrix, out)
        else:
            logits = self._flat.own_logits(states.float())
            out.copy_(F.pad(logits, (0, out.shape[1] - logits.shape[1])))
        if self.model.logit_scale != 1:
            out *= self.model.logit_scale
        if cap := self.model.embeddings.logit_cap:
            self.kernels.soft_cap(out, cap)

    def _run_modules(self, batch: ForwardBatch, cache: Tensor) -> None:
        kernels = self.kernels
        leave_cores_to(kernels.name)  # Torch's threads would also cut rows where the batch says.
        attentions = enumerate(self.model.attentions)
        group_pages = [each.for_one_pass() for each in batch.pages]

        def attend(query: Tensor, key: Tensor, value: Tensor, _: Any, options: dict) -> Tensor:
            layer, attention = next(attentions)
            layer_cache = self.layout.layer_cache(cache, layer)
            pages = group_pages[self.layout.locations[layer].group]
            projections = query, key, value
            return paged_attention(
                kernels, attention.heads, projections, options, batch.positions, layer_cache, pages
            )

        states = self._flat.hidden_states(batch.tokens, batch.positions, attend)
        states = states.to(kernels.dtype).contiguous()
        launch(kernels.add_scaled, states, 1.0, self.hidden[: len(states)])  # a copy

    def _sample_tokens(self, modules: PreTrainedModel) -> Tensor:
        """Return random tokens. None is the padding token, which some models give no position."""
        embeddings: Any = modules.get_input_embeddings()
        sizes = len(embeddings.weight), flat.output_layer(modules).out_features
        ids = torch.arange(min(*sizes, self.model.vocabulary))
        if (padding := getattr(modules.config.get_text_config(), "pad_token_id", None)) is not None:
            ids = ids[ids != padding]
        chosen = torch.randint(len(ids), _SAMPLE_SHAPE, generator=torch.Generator().manual_seed(0))
        return ids[chosen][:, : self.model.context_tokens]

    def _widen_small_tensors(self, modules: PreTrainedModel) -> None:
        """Copy all that stays in torch to float32, which also detaches it from the files."""
        for name, tensor in (*modules.named_parameters(), *modules.named_buffers()):
            is_stack = tensor.ndim == 3 and name.rpartition(".")[0] in self.model.expert_modules
            if name not in self.model.packed and not is_stack:
                dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
                tensor.data = tensor.data.to(dtype, copy=True)

    def _pack(self, modules: PreTrainedModel) -> None:
        """Hand the matrices to the back end, and move all else to its device."""
        kernels = self.kernels
        vocabulary = self.model.vocabulary  # a draft model takes its target's
        output_layer = flat.output_layer(modules)
        self._has_plain_output = type(output_layer) is nn.Linear and output_layer.bias is None

        def pack(name: str, weight: Tensor) -> Tensor:
            if name not in self.model.packed:
                return weight.to(kernels.device)
            if self._has_plain_output and weight is output_layer.weight:
                matrices = [Packer(kernels).table(weight[:vocabulary], vocabulary)]
            else:
                stack = weight if weight.ndim == 3 else weight[None]
                matrices = [*map(kernels.pack, stack.mT if self.model.packed[name] else stack)]
            placeholder = torch.tensor(torch.nan, device=kernels.device).expand(weight.shape)
            return WeightHandle.of(placeholder, PackedWeight(name, kernels, tuple(matrices)))

        for name in self.model.expert_modules:
            PackedExperts(modules.get_submodule(name), kernels)
        replace_parameters(modules, pack)
        for buffer in modules.buffers():
            buffer.data = buffer.data.to(kernels.device)


def _release(modules: PreTrainedModel) -> None:
    """Drop the weights. The modules form cycles, which a frozen garbage collector never visits."""
    for module in modules.modules():
        module._parameters.clear()
        vars(module).pop("forward", None)

"""Describes a transformers model by running it without weights, and refuses what cannot be paged.

Matmuls, experts and attention are replaced by cheap functions of each token alone. If the rest of
the model also treats each token alone, then shuffling the tokens only shuffles the results.
"""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig, PreTrainedModel

from ....kernels.interface import Heads
from ..architectures.config import FULL, SLIDING, ModelConfig
from ..checkpoint import Checkpoint, GgufCheckpoint, ModelError
from ..checkpoint.files import first_line
from ..layers.embeddings import Embeddings
from ..layers.norm import UnweightedNorm
from . import flat, masks
from .experts import expert_modules
from .flat import FlatModel
from .handles import WeightHandle, replace_parameters
from .invariance import function_name, is_independent, needs_whole_vectors
from .spec import AttentionSpec, GenericSpec, Unsupported

_TOKENS = 13  # a prime, so that no size of the model is likely to equal it
_FAR = 100_003  # what is added to positions that the model counts by itself
_LARGEST_RAW_WEIGHT = 2**26  # elements that may stay in torch, as float32
_LAYER_TYPES = (FULL, SLIDING, "chunked_attention")
_HEADS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
# The tensors that attention may be given. The kernels have sinks, and the others change nothing.
_KNOWN_TENSORS = ("s_aux", "position_ids", "input_ids")


def describe(checkpoint: Checkpoint) -> GenericSpec:
    """Describe the checkpoint's decoder, reading no weights. Raises `ModelError` if unsupported."""
    try:
        return _describe(checkpoint)
    except ModelError:
        raise
    except Exception as error:  # transformers' modules can raise anything
        reason = str(error)
        if not isinstance(error, Unsupported):
            reason = f"fails on packed tokens with {type(error).__name__}: {first_line(error)}"
        raise ModelError(
            f"model {checkpoint.name!r} has the architecture "
            f"{checkpoint.raw_config.get('model_type')!r}, which cannot run through transformers: "
            f"it {reason}"
        ) from error


def _describe(checkpoint: Checkpoint) -> GenericSpec:
    model = _empty_model(checkpoint)
    text = model.config.get_text_config(decoder=True)
    context = _context_tokens(checkpoint.name, text) - flat.first_position(model)
    output_layer = flat.output_layer(model)
    tied = output_layer.weight is model.get_input_embeddings().weight
    parameters = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}

    probe = _Probe(model, context)
    attentions, context = probe.read_attentions()
    probe.check_tokens_stay_apart(context)
    scale, cap = probe.read_logit_transform()
    short_contexts = [
        module.config.rope_parameters["original_max_position_embeddings"]
        for module in flat.long_rotaries(model)
    ]
    vocabulary, hidden_size = output_layer.out_features, output_layer.in_features
    return GenericSpec(
        Embeddings("", vocabulary, hidden_size, tied, logit_cap=cap),
        layers=(),
        final_norm=UnweightedNorm(hidden_size, 0),  # never run, as the modules include their own
        context_tokens=context,
        class_name=type(model).__name__,
        attentions=attentions,
        parameters=parameters,
        packed={stub.name: stub.transposed for stub in probe.stubs if stub.can_be_packed},
        expert_modules=tuple(expert_modules(model)),
        padded_modules=frozenset(probe.audit.padded_modules),
        batch_dependent=tuple(sorted(probe.audit.batch_dependent)),
        logit_scale=scale,
        short_context=min(short_contexts, default=None),
    )


def _empty_model(checkpoint: Checkpoint) -> PreTrainedModel:
    """Build the model without memory for its weights, after the checks that need only a config."""
    if isinstance(checkpoint, GgufCheckpoint):
        raise Unsupported("is a GGUF file, and only native models are read from those")
    if checkpoint.quantisation:
        method = checkpoint.quantisation.method
        raise Unsupported(f"is quantised with {method}, which only native models can be")
    model_class, config = flat.model_class(deepcopy(checkpoint.config))
    for name in checkpoint.raw_config.get("architectures") or ():
        if name != model_class.__name__ and not name.endswith(_HEADS):
            raise Unsupported(f"has the head of {name}, which does not generate text")
    if config.is_encoder_decoder:
        raise Unsupported("is an encoder-decoder model")
    for layer_type in getattr(config.get_text_config(), "layer_types", None) or ():
        if layer_type not in _LAYER_TYPES:
            raise Unsupported(f"has layers of the type {layer_type!r}, whose state cannot be paged")
    with torch.device("meta"):
        model = model_class._from_config(config, dtype=torch.float32, **flat.PLAIN)
    return model.eval()


def _context_tokens(name: str, text: PreTrainedConfig) -> int:
    if getattr(text, "max_position_embeddings", None):
        return ModelConfig(name, text, tied=False).context_tokens
    if not getattr(text, "max_target_positions", None):
        raise Unsupported("states no max_position_embeddings")
    return text.max_target_positions


class _Stub:
    """Stands in for a weight's operations, and notes how the model uses the weight."""

    def __init__(self, name: str, values: Tensor) -> None:
        self.name = name
        self.transposed = False
        self._values = values
        self._is_matrices = values.ndim == 2
        self._is_read = False

    @property
    def can_be_packed(self) -> bool:
        return self._is_matrices and not self._is_read

    def multiply(self, x: Tensor, transposed: bool) -> Tensor:
        self.transposed = transposed
        matrix = self._values[0] if self._values.ndim == 3 else self._values
        factors = matrix[0] if transposed else matrix[:, 0]
        return x[..., torch.arange(len(factors)) % x.shape[-1]] * factors

    def look_up(self, ids: Tensor) -> Tensor:
        return self._values[ids]

    def member(self, index: int) -> "_Stub":
        self._is_matrices = True
        return self

    def read(self) -> None:
        self._is_read = True
        is_stack = self._values.squeeze().ndim > 2
        if is_stack or self._values.numel() > _LARGEST_RAW_WEIGHT:
            raise Unsupported(f"multiplies by {self.name} in its own way, outside our matmuls")


class _Audit(TorchFunctionMode):
    """Notes the torch functions whose bits may depend on the batch, and who calls them."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.padded_modules: set[str] = set()
        self.batch_dependent: set[str] = set()
        self._running: list[str] = []
        for name, module in model.named_modules():
            module.forward = partial(self._run, name, module.forward)

    def _run(self, name: str, forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
        self._running.append(name)
        try:
            return forward(*args, **kwargs)
        finally:
            self._running.pop()

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = function_name(func)
        is_ours = name in ("linear", "addmm", "bmm", "embedding") and WeightHandle in types
        if needs_whole_vectors(func, args, kwargs):
            self.padded_modules.add(self._running[-1])
        elif not is_ours and not is_independent(func, args, result):
            is_complex = any(isinstance(x, Tensor) and x.is_complex() for x in (result, *args))
            self.batch_dependent.add("complex arithmetic" if is_complex else f"torch's {name}")
        return result


class _FarRow(TorchFunctionMode):
    """Shifts any count along the row, to expose a model that takes such counts for positions.

    Some do so only in effects that begin after thousands of tokens.
    """

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self._tokens = tokens

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        return result + _FAR if func is torch.arange and len(result) == self._tokens else result


class _Probe:
    """A model with stubs for its weights, and the experiments that are run on it."""

    def __init__(self, model: PreTrainedModel, context_tokens: int) -> None:
        self._context_tokens = context_tokens
        self._random = torch.Generator().manual_seed(0)
        self.stubs: list[_Stub] = []
        self._inside_experts = tuple(f"{name}." for name in expert_modules(model))
        replace_parameters(model, self._stand_in)
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                if buffer.is_floating_point():
                    module._buffers[name] = self._values(buffer.shape).to(buffer.dtype)
                else:
                    module._buffers[name] = torch.zeros(buffer.shape, dtype=buffer.dtype)
        for experts in expert_modules(model).values():
            experts.forward = lambda x, _, weights: x * weights.sum(-1, keepdim=True)
        flat.pin_long_rotaries(model, context_tokens)
        self.audit = _Audit(model)
        self._model = FlatModel(model)
        self._positions = torch.arange(min(_TOKENS - 2, context_tokens))
        self._tokens = self._positions + 3  # the first ids are often special

    def read_attentions(self) -> tuple[tuple[AttentionSpec, ...], int]:
        """Return each call of attention, and the longest context for which they are right."""
        self._model.use_attention(masks.IMPLEMENTATION)
        calls, _ = self._run(self._tokens, self._positions)
        self._model.use_attention(flat.IMPLEMENTATION)
        if not calls:
            raise Unsupported("does not use transformers' attention interface")
        attentions = []
        readings: dict[int, tuple[int | None, int]] = {}  # by the id of a mask, which layers share
        for query, key, value, mask, options in calls:
            for name, option in options.items():
                if isinstance(option, Tensor) and name not in _KNOWN_TENSORS:
                    raise Unsupported(f"gives attention {name}, which paged attention lacks")
            if {query.shape[2], key.shape[2], value.shape[2]} != {len(self._tokens)}:
                raise Unsupported("attends to other keys than those of its tokens")
            if len(query) > 1 or key.shape[1] != value.shape[1] or query.shape[1] % key.shape[1]:
                raise Unsupported("has attention heads that do not form groups")
            if id(mask) not in readings:
                readings[id(mask)] = masks.read_mask(mask, self._context_tokens)
            heads = Heads(query.shape[1], key.shape[1], max(key.shape[3], value.shape[3]))
            attentions.append(AttentionSpec(heads, readings[id(mask)][0]))
        return tuple(attentions), min(context for _, context in readings.values())

    def check_tokens_stay_apart(self, context_tokens: int) -> None:
        """Refuse a model in which a token's results depend on its place or its neighbours."""
        with self.audit:
            expected = self._results(self._tokens, self._positions)
            self._model.own_logits(expected[-1])
        # The tokens return in reverse, between strangers from the end of the context.
        stranger, far = self._tokens[:1] + _TOKENS, torch.tensor([context_tokens - 1])
        tokens = torch.cat([stranger, self._tokens.flip(0), stranger])
        positions = torch.cat([far, self._positions.flip(0), far])
        with _FarRow(len(tokens)):
            shuffled = self._results(tokens, positions)
        for alone, among in zip(expected, shuffled, strict=True):
            difference = (among[1:-1].flip(0) - alone).abs().max()
            if not difference <= 1e-3 * alone.abs().max():
                raise Unsupported(
                    "mixes tokens outside attention, or ignores the positions that it is given"
                )

    def read_logit_transform(self) -> tuple[float, float | None]:
        """Return the scale, and any soft cap after it, that the model applies to its logits."""
        layer = self._model.output_layer
        raw = 10 * torch.randn(layer.out_features, generator=self._random)
        raw[0], raw[1] = 2.0**-12, 2.0**40
        layer.forward = lambda _: raw.clone()[None, None]  # type: ignore[assignment]
        for name, buffer in self._model.model.named_buffers(recurse=False):
            if buffer.is_floating_point() and buffer.shape[-1:] == raw.shape:
                raise Unsupported(f"changes its logits by {name}")
        output = self._model.call(self._tokens[:1], self._positions[:1], _attend_to_itself)
        logits = output.logits.flatten()
        scale = float(logits[0] / raw[0])
        cap = float(logits[1]) if logits[1] < scale * raw[1] / 2 else None
        expected = cap * torch.tanh(raw * scale / cap) if cap else raw * scale
        if logits.shape != raw.shape or not torch.allclose(logits, expected, 1e-4, 1e-6):
            raise Unsupported("changes its logits by more than a scale and a soft cap")
        return scale, cap

    def _run(self, tokens: Tensor, positions: Tensor) -> tuple[list[tuple], Tensor]:
        """Return the arguments of each call of attention, and the final hidden states."""
        calls = []

        def attend(*arguments: Any) -> Tensor:
            calls.append(arguments)
            return _attend_to_itself(*arguments)

        return calls, self._model.hidden_states(tokens, positions, attend)

    def _results(self, tokens: Tensor, positions: Tensor) -> list[Tensor]:
        """Return all queries, keys and values, and the hidden states, with tokens first."""
        calls, hidden = self._run(tokens, positions)
        return [*(heads[0].transpose(0, 1) for call in calls for heads in call[:3]), hidden]

    def _stand_in(self, name: str, parameter: Tensor) -> Tensor:
        values = self._values(parameter.shape)
        if values.ndim < 2 or name.startswith(self._inside_experts):
            return values
        self.stubs.append(_Stub(name, values))
        return WeightHandle.of(values, self.stubs[-1])

    def _values(self, shape: torch.Size) -> Tensor:
        """Return random values of any shape in little memory, as rows that overlap."""
        values = 0.5 + torch.rand(sum(shape) + 1, generator=self._random)
        return values.as_strided(shape, [1] * len(shape))


def _attend_to_itself(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return value.repeat_interleave(query.shape[1] // value.shape[1], 1).transpose(1, 2).contiguous()

"""Runs a transformers model on flat tokens, with attention done by the caller.

All sequences of a step lie end to end in one row, with their own positions. The model keeps no
cache and builds no mask, so it is right only if nothing but attention mixes tokens. `probe.py`
checks that.
"""

import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

from .spec import Unsupported

IMPLEMENTATION = "prefixserve"
# Models are built with transformers' plain code. A config could otherwise name kernels on the hub.
PLAIN: dict[str, Any] = {"attn_implementation": "eager", "experts_implementation": "eager"}

# Takes queries, keys and values as `[1, heads, tokens, size]`, the mask, and the keyword arguments
# of transformers' attention interface. Returns `[1, tokens, heads, value size]`.
Attend = Callable[[Tensor, Tensor, Tensor, Any, dict[str, Any]], Tensor]

_attend: ContextVar[Attend] = ContextVar("attend")


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Hand a call of the attention interface to whoever is running the model."""
    return _attend.get()(query, key, value, attention_mask, options), None


AttentionInterface.register(IMPLEMENTATION, attention)


def model_class(config: PreTrainedConfig) -> tuple[type[PreTrainedModel], PreTrainedConfig]:
    """Return transformers' own class for a config, and the part of the config that it takes.

    A checkpoint's `auto_map` is never consulted, so none of its code can run.
    """
    for mapping in (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    ):
        if type(config) in mapping:
            found: Any = mapping[type(config)]
            takes_text_config = found.config_class is config.sub_configs.get("text_config")
            return found, config.get_text_config() if takes_text_config else config
    raise Unsupported("is not a causal language model")


class _ReachedOutputLayer(Exception):
    """Ends a forward pass, and carries the output layer's input."""


class FlatModel:
    """Takes over a model's attention and output layer, which changes the model for good."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.output_layer = output_layer(model)
        self.own_logits = self.output_layer.forward
        self.output_layer.forward = self._stop  # type: ignore[assignment]
        self.first_position = first_position(model)
        self._positions = torch.zeros(0)
        self.use_attention(IMPLEMENTATION)
        _drop_idle_temperature(model)
        # BART and its relatives count positions along the row, whatever positions they are given.
        for module in model.modules():
            if isinstance(module, nn.Embedding) and _takes_positions(type(module)):
                module.register_forward_pre_hook(self._give_positions, with_kwargs=True)

    def use_attention(self, name: str) -> None:
        """Choose a registered attention implementation, also where a module has its own config."""
        for module in self.model.modules():
            if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
                config._attn_implementation = name

    def hidden_states(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Return the input of the output layer, as `[tokens, hidden size]`."""
        try:
            self.call(tokens, positions, attend)
        except _ReachedOutputLayer as reached:
            return reached.args[0].flatten(0, -2)
        raise Unsupported("computes its logits without its output layer")

    @torch.no_grad()
    def call(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Any:
        """Call the model, with `attend` as its attention."""
        self._positions = positions.long()[None] + self.first_position
        previous = _attend.set(attend)
        try:
            inputs = {"input_ids": tokens.long()[None], "position_ids": self._positions}
            return self.model(**inputs, use_cache=False)
        finally:
            _attend.reset(previous)

    def _stop(self, states: Tensor) -> Tensor:
        raise _ReachedOutputLayer(states)

    def _give_positions(self, _: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        if (given := kwargs.get("position_ids")) is not None:
            kwargs["position_ids"] = self._positions.view_as(given)


def _takes_positions(module_class: type[nn.Module]) -> bool:
    return "position_ids" in inspect.signature(module_class.forward).parameters


def _drop_idle_temperature(model: PreTrainedModel) -> None:
    """Turn off Llama 4's attention temperature, which counts positions along the row.

    It begins only after the first chunk of attention, where the served context ends.
    """
    for module in model.modules():
        if getattr(module, "attn_temperature_tuning", False):
            config: Any = module.config
            chunk = config.attention_chunk_size
            if "chunked_attention" in config.layer_types and chunk <= config.floor_scale:
                module.attn_temperature_tuning = False  # type: ignore[assignment]


def output_layer(model: PreTrainedModel) -> nn.Linear:
    layer = model.get_output_embeddings()
    if not isinstance(layer, nn.Linear):
        raise Unsupported("has no single linear output layer")
    return layer


def first_position(model: PreTrainedModel) -> int:
    """Return the position of a sequence's first token. RoBERTa's follow its padding id."""
    for module in model.modules():
        if hasattr(module, "create_position_ids_from_input_ids"):
            return cast(int, module.padding_idx) + 1
    return 0


def long_rotaries(model: PreTrainedModel) -> Iterator[Any]:
    """Yield the rotary embeddings that use LongRoPE."""
    for module in model.modules():
        if "longrope" in str(getattr(module, "rope_type", "")):
            yield module


def pin_long_rotaries(model: PreTrainedModel, context_tokens: int) -> None:
    """Have the served context choose LongRoPE's frequencies, as it does for native models.

    Transformers chooses by the highest position in the batch, so each call is given one more.
    """

    def pinned(
        forward: Callable, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        extended = nn.functional.pad(position_ids, (0, 1), value=context_tokens - 1)
        return tuple(table[:, :-1] for table in forward(x, extended, *args, **kwargs))

    for module in long_rotaries(model):
        module.forward = partial(pinned, module.forward)

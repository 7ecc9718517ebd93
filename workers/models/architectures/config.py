"""Reads the config fields that families share, and refuses values that no layer can compute."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ....kernels.interface import Heads
from ....kernels.linear import Activation
from ..checkpoint import ModelError
from ..layers.rotary import LongRotary, Rotary

FULL = "full_attention"
SLIDING = "sliding_attention"

_ROTARY_TYPES = ("default", "linear", "llama3", "yarn", "longrope", "proportional")
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
}


def require(model: str, what: str, value: object, supported: Collection[object]) -> None:
    """Raise a `ModelError` that names `what` and its value, unless the value is supported."""
    if value not in tuple(supported):
        raise ModelError(
            f"model {model!r} has {what} {value!r}; supported: {', '.join(map(str, supported))}"
        )


@dataclass
class ModelConfig:
    """A decoder's config, as the families read it."""

    name: str  # the model's name, for error messages
    text: PreTrainedConfig  # the decoder's own config, which a multimodal config may wrap
    tied: bool  # whether the input embedding also serves as the output layer

    def get(self, field: str, default: Any = None) -> Any:
        """Return a field's value, or `default` if it is missing or None."""
        value = getattr(self.text, field, None)
        return default if value is None else value

    def require(self, what: str, value: object, supported: Collection[object]) -> None:
        require(self.name, what, value, supported)

    def refuse(self, *options: str) -> None:
        """Raise `ModelError` if the config turns on any of these options."""
        for option in options:
            self.require(option, self.get(option) or None, (None,))

    def layer_types(self, default: str = FULL) -> list[str]:
        """Return each layer's type. If the config lists none, all have the type `default`."""
        return self.get("layer_types") or [default] * self.text.num_hidden_layers

    @cached_property
    def activation(self) -> Activation:
        name = self.get("hidden_activation") or self.text.hidden_act
        self.require("the activation", name, _ACTIVATIONS)
        return _ACTIVATIONS[name]

    @cached_property
    def heads(self) -> Heads:
        queries = self.text.num_attention_heads
        size = self.get("head_dim") or self.text.hidden_size // queries
        return Heads(queries, self.text.num_key_value_heads, size)

    def window(self, layer_type: str) -> int | None:
        """Return the sliding window of such a layer, or None if it attends to all tokens."""
        self.require("the layer type", layer_type, (FULL, SLIDING))
        return self.text.sliding_window if layer_type == SLIDING else None

    def rope_parameters(self, layer_type: str) -> dict[str, Any]:
        """Return the rotary parameters for a layer type.

        Most configs have one set for all types.
        """
        parameters = self.get("rope_parameters", {})
        return parameters.get(layer_type, parameters) or {}

    def rotary(self, layer_type: str, head_size: int, partial: bool = False) -> Rotary:
        """Return the rotary embedding for a layer type.

        Only a family that passes `partial` may have a `partial_rotary_factor`. M-RoPE needs no case
        of its own, since for text it equals the plain rotary embedding.
        """
        parameters = self.rope_parameters(layer_type)
        kind = parameters["rope_type"]
        fraction = parameters.get("partial_rotary_factor", 1)
        self.require("the rotary type", kind, _ROTARY_TYPES)
        if not partial and kind != "proportional":
            self.require("partial_rotary_factor", fraction, (1,))
        if kind == "default":
            size = int(head_size * fraction)
            exponents = torch.arange(0, size, 2, dtype=torch.float32) / size
            divisors = torch.tensor(self.get("rope_divisors", 1.0))  # a GGUF file's Llama 3 scaling
            return Rotary(tuple((1.0 / parameters["rope_theta"] ** exponents / divisors).tolist()))

        def scaled(context: int | None = None) -> tuple[tuple[float, ...], float]:
            # Transformers takes a layer type only if the config has parameters for each type.
            parameters_key = layer_type if parameters is not self.text.rope_parameters else None
            compute = ROPE_INIT_FUNCTIONS[kind]
            frequencies, amplitude = compute(self.text, seq_len=context, layer_type=parameters_key)
            return tuple(frequencies.tolist()), amplitude

        if kind == "longrope":
            short_context = parameters["original_max_position_embeddings"]
            return LongRotary(
                *scaled(),
                short_context=short_context,
                long_frequencies=scaled(short_context + 1)[0],
            )
        return Rotary(*scaled())

    @property
    def context_tokens(self) -> int:
        """The longest context. Configs that turn YaRN on often leave the positions as they were."""
        positions = self.text.max_position_embeddings
        rope_parameters = self.rope_parameters(FULL)
        if rope_parameters.get("rope_type") != "yarn" or not rope_parameters.get("factor"):
            return positions
        return max(
            positions,
            int(rope_parameters["original_max_position_embeddings"] * rope_parameters["factor"]),
        )

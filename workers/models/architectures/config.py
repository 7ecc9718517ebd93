"""Reads the fields that families share, and refuses by name what the layers cannot compute."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ....kernels.interface import Activation, Heads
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
    if value not in tuple(supported):
        raise ModelError(
            f"model {model!r} has {what} {value!r}; supported: {', '.join(map(str, supported))}"
        )


@dataclass
class ModelConfig:
    name: str
    text: PreTrainedConfig  # the decoder's own, where a multimodal config wraps it
    tied: bool

    def get(self, field: str, default: Any = None) -> Any:
        value = getattr(self.text, field, None)
        return default if value is None else value

    def require(self, what: str, value: object, supported: Collection[object]) -> None:
        require(self.name, what, value, supported)

    def refuse(self, *options: str) -> None:
        for option in options:
            self.require(option, self.get(option) or None, (None,))

    def layer_types(self, usual: str = FULL) -> list[str]:
        return self.get("layer_types") or [usual] * self.text.num_hidden_layers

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
        self.require("the layer type", layer_type, (FULL, SLIDING))
        return self.text.sliding_window if layer_type == SLIDING else None

    def rope_parameters(self, layer_type: str) -> dict[str, Any]:
        parameters = self.get("rope_parameters", {})
        return parameters.get(layer_type, parameters)

    def rotary(self, layer_type: str, head_size: int, partial: bool = False) -> Rotary:
        """Only a `partial` family reads `partial_rotary_factor`. For text, M-RoPE is plain."""
        parameters = self.rope_parameters(layer_type)
        kind = parameters["rope_type"]
        share = parameters.get("partial_rotary_factor", 1)
        self.require("the rotary type", kind, _ROTARY_TYPES)
        if not partial and kind != "proportional":
            self.require("partial_rotary_factor", share, (1,))
        if kind == "default":
            size = int(head_size * share)
            exponents = torch.arange(0, size, 2, dtype=torch.float32) / size
            divisors = torch.tensor(self.get("rope_divisors", 1.0))  # a GGUF file's Llama 3 scaling
            return Rotary(tuple((1.0 / parameters["rope_theta"] ** exponents / divisors).tolist()))

        def scaled(context: int | None = None) -> tuple[tuple[float, ...], float]:
            own = layer_type if parameters is not self.text.rope_parameters else None
            compute = ROPE_INIT_FUNCTIONS[kind]
            frequencies, amplitude = compute(self.text, seq_len=context, layer_type=own)
            return tuple(frequencies.tolist()), amplitude

        if kind == "longrope":
            short = parameters["original_max_position_embeddings"]
            return LongRotary(*scaled(), short_context=short, long_frequencies=scaled(short + 1)[0])
        return Rotary(*scaled())

    @property
    def context_tokens(self) -> int:
        """Configs that turn YaRN on often leave `max_position_embeddings` as it was."""
        positions = self.text.max_position_embeddings
        rope = self.rope_parameters(FULL)
        if rope.get("rope_type") != "yarn" or not rope.get("factor"):
            return positions
        return max(positions, int(rope["original_max_position_embeddings"] * rope["factor"]))

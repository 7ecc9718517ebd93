"""Reads the config of an EAGLE-3 or DFlash head, as speculators or SpecForge writes it.

Speculators nests the layers' config, and names a target layer by the input that the head reads.
SpecForge's config is flat, and names the layer whose output is read, which is one lower.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from transformers import AutoConfig

from ..architectures import parts
from ..architectures.config import SLIDING, ModelConfig
from ..checkpoint import Checkpoint, GgufCheckpoint, ModelError
from ..checkpoint.files import first_line
from ..layers.layer import Layer
from ..loading.source import OUTPUT_LAYER
from ..spec import ModelSpec
from . import gguf
from .parts import INPUT_TABLE, OFFSETS, DraftVocabulary

_BY_ARCHITECTURE = {
    "LlamaForCausalLMEagle3": "eagle3",
    "Eagle3LlamaForCausalLM": "eagle3",
    "Eagle3Qwen3ForCausalLM": "eagle3",
    "DFlashDraftModel": "dflash",
    "DSparkDraftModel": "dspark",
    "Qwen3DSparkModel": "dspark",
    "Gemma4AssistantForCausalLM": "assistant",
    "Gemma4UnifiedAssistantForCausalLM": "assistant",
}
_NESTED = ("eagle_config", "dflash_config")


def variant_of(checkpoint: Checkpoint) -> str | None:
    """Return which kind of head a checkpoint says that it is, or None for any other model."""
    if isinstance(checkpoint, GgufCheckpoint):
        architecture = checkpoint.file.architecture
        return architecture if architecture in gguf.ARCHITECTURES else None
    config = checkpoint.raw_config
    if stated := config.get("speculators_model_type"):
        return str(stated)
    named = [_BY_ARCHITECTURE.get(str(name)) for name in config.get("architectures") or ()]
    return next(filter(None, named), None)


@dataclass
class HeadConfig:
    """A head's own checkpoint, and the model that it is to draft for."""

    checkpoint: Checkpoint
    variant: str
    has: Callable[[str], bool]  # whether it stores a module, such as `lm_head`
    target: ModelSpec
    target_name: str

    @cached_property
    def stored(self) -> dict[str, Any]:
        if isinstance(self.checkpoint, GgufCheckpoint):
            return gguf.read_head_config(self.checkpoint.file)
        return self.checkpoint.raw_config

    @property
    def is_speculators(self) -> bool:
        return "speculators_model_type" in self.stored

    @property
    def tokens(self) -> int:
        """The size of the target's own vocabulary."""
        return self.target.embeddings.own_tokens

    @cached_property
    def layers(self) -> ModelConfig:
        """The config of the head's decoder layers."""
        name, stored = self.checkpoint.name, self.stored
        try:
            text = AutoConfig.for_model(**stored.get("transformer_layer_config", stored))
        except Exception as error:  # the validators raise several kinds
            raise ModelError(
                f"the head {name!r} has an unusable config: {first_line(error)}"
            ) from error
        config = ModelConfig(name, text, tied=False)
        config.require("layers of the type", text.model_type, ("llama", "qwen3"))
        config.require("num_hidden_layers", text.num_hidden_layers, range(1, 17))
        target_size = self.get("target_hidden_size", text.hidden_size)
        self.must_match("hidden size", target_size, self.target.hidden_size)
        self.must_match("vocabulary", text.vocab_size, self.tokens)
        return config

    def get(self, field: str, default: Any = None) -> Any:
        """Return a field of the config or of a section in it, or `default` if it is not set."""
        stored = self.stored
        sections = [stored[name] for name in _NESTED if isinstance(stored.get(name), dict)]
        values = (section.get(field) for section in (*sections, stored))
        return next((value for value in values if value is not None), default)

    def number(
        self, field: str, default: int | None = None, *, lowest: int, highest: int = 2**31
    ) -> int:
        value = self.get(field, default)
        if type(value) is not int or not lowest <= value <= highest:
            raise ModelError(
                f"the head {self.checkpoint.name!r} has {field} {value!r}; it must be a whole "
                f"number from {lowest} to {highest}"
            )
        return value

    def require(self, field: str, value: object) -> None:
        """Raise `ModelError` if the config gives the field another value."""
        self.layers.require(field, self.get(field, value), (value,))

    def refuse(self, *options: str) -> None:
        for option in options:
            self.layers.require(option, self.get(option) or None, (None,))

    def must_match(self, what: str, expected: object, actual: object) -> None:
        if expected != actual:
            raise ModelError(
                f"the head {self.checkpoint.name!r} does not fit model {self.target_name!r}: it "
                f"was made for a {what} of {expected}, and the model has {actual}"
            )

    def taps(self, default: tuple[int, ...] = ()) -> tuple[int, ...]:
        """Return the target's layers whose inputs the head reads."""
        stored = self.stored
        inputs = stored.get("aux_hidden_state_layer_ids")
        inputs = inputs or stored.get("eagle_aux_hidden_state_layer_ids")
        outputs = self.get("target_layer_ids") or self.get("eagle_aux_hidden_state_layer_ids")
        listed = inputs or outputs or list(default)
        shift = 1 if outputs and not inputs else 0
        depth = len(self.target.layers)
        is_list = isinstance(listed, list) and listed and all(type(n) is int for n in listed)
        if not is_list or not all(0 <= layer + shift <= depth for layer in listed):
            raise ModelError(
                f"the head {self.checkpoint.name!r} does not fit model {self.target_name!r}: it "
                f"reads the layers {listed!r:.80}, and the model has {depth}"
            )
        return tuple(layer + shift for layer in listed)

    def vocabulary(self) -> DraftVocabulary:
        """Describe the tables that the head has, and check that the target has the others."""
        size = self.layers.text.hidden_size
        outputs = self.number("draft_vocab_size", self.tokens, lowest=1, highest=self.tokens)
        reduced = outputs < self.tokens
        own_output = reduced or self.has(OUTPUT_LAYER)
        own_input = self.has(INPUT_TABLE)
        if not (own_input and own_output):
            self.must_match("shared table's width", size, self.target.hidden_size)
        if reduced and not self.has(OFFSETS):
            raise ModelError(
                f"the head {self.checkpoint.name!r} has a draft_vocab_size of {outputs}, but no "
                f"tensor {OFFSETS} to say which tokens those are"
            )
        rows = outputs if own_output else 0
        return DraftVocabulary(self.target.vocabulary, size, own_input, rows, reduced)

    def decoder_layers(self, head_norms: bool = False) -> tuple[Layer, ...]:
        """Describe Llama's layers, with Qwen3's norms on queries and keys where those apply."""
        config = self.layers
        layers = []
        for index, layer_type in enumerate(config.layer_types()):
            attention = parts.attention(config, index, layer_type, partial=True)
            if self.get("use_swa") or layer_type == SLIDING:
                window = self.get("swa_window_size", self._stored_window())
                attention = replace(attention, window=window)
            if head_norms or config.text.model_type == "qwen3":
                attention = replace(attention, head_norms=parts.head_norms(config, index))
            layers.append(parts.layer(config, index, attention, parts.gated_mlp(config, index)))
        return tuple(layers)

    def _stored_window(self) -> int | None:
        """Return `sliding_window`, which Qwen3's config class drops unless a flag is set too."""
        return self.stored.get("transformer_layer_config", self.stored).get("sliding_window")

"""Model families, as small descriptions over one decoder."""

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ...kernels.interface import Activation, Heads
from .checkpoint import Checkpoint, ModelError


@dataclass(frozen=True)
class Family:
    """How a family departs from Llama. Biases, windows and rotary scaling are read from a model."""

    head_norms: bool = False  # RMSNorm on each query and key head
    output_norms: bool = False  # RMSNorm on what attention and the MLP add to the residual
    norm_offset: float = 0.0  # added to each norm's weight
    scales_embeddings: bool = False  # by the square root of the width
    windows_every_layer: bool = False  # `sliding_window` applies without `layer_types`


FAMILIES = {
    "llama": Family(),
    "mistral": Family(windows_every_layer=True),
    "qwen2": Family(),
    "qwen3": Family(head_norms=True),
    "gemma3_text": Family(
        head_norms=True, output_norms=True, norm_offset=1.0, scales_embeddings=True
    ),
}
_WRAPPERS = ("gemma3", "idefics3")  # hold a decoder's config under `text_config`
_ROTARY_TYPES = ("default", "linear", "llama3", "yarn")
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_UNSUPPORTED_OPTIONS = (
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "use_bidirectional_attention",
)


@dataclass(frozen=True, eq=False)
class Rotary:
    frequencies: Tensor  # [head size / 2]
    amplitude: float

    def table(self, positions: int) -> Tensor:
        angles = torch.arange(positions, dtype=torch.float32)[:, None] * self.frequencies
        return torch.cat([angles.cos(), angles.sin()], 1) * self.amplitude


@dataclass(frozen=True)
class ModelSpec:
    family: Family
    vocabulary: int
    width: int
    mlp_width: int
    heads: Heads
    attention_scale: float
    activation: Activation
    norm_eps: float
    context_tokens: int
    tied: bool  # the output layer is the embedding table
    windows: tuple[int | None, ...]  # one for each layer
    rotaries: tuple[Rotary, ...]  # one for each layer


def describe(checkpoint: Checkpoint) -> ModelSpec:
    """Reads only the config, and raises `ModelError` for a model that the decoder cannot run."""

    def require(what: str, value: object, supported: tuple[object, ...]) -> None:
        if value not in supported:
            raise ModelError(
                f"model {checkpoint.name!r} has {what} {value!r}; supported: "
                + ", ".join(map(str, supported))
            )

    require("the architecture", checkpoint.raw_config.get("model_type"), (*FAMILIES, *_WRAPPERS))
    for name in checkpoint.raw_config.get("architectures") or ():
        require("the head", name.rpartition("For")[2], ("CausalLM", "ConditionalGeneration"))
    config = checkpoint.config.get_text_config()
    require("the text architecture", config.model_type, tuple(FAMILIES))
    for option in _UNSUPPORTED_OPTIONS:
        require(option, getattr(config, option, None) or None, (None,))
    activation = getattr(config, "hidden_activation", None) or config.hidden_act
    require("the activation", activation, tuple(_ACTIVATIONS))

    family = FAMILIES[config.model_type]
    usual = "sliding_attention" if family.windows_every_layer else "full_attention"
    kinds = getattr(config, "layer_types", None) or [usual] * config.num_hidden_layers
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rotaries = {}
    for kind in set(kinds):
        require("the layer type", kind, ("full_attention", "sliding_attention"))
        parameters = config.rope_parameters.get(kind, config.rope_parameters)
        require("the rotary type", parameters["rope_type"], _ROTARY_TYPES)
        require("partial_rotary_factor", parameters.get("partial_rotary_factor", 1), (1,))
        rotaries[kind] = _rotary(config, kind, parameters, size)

    return ModelSpec(
        family=family,
        vocabulary=config.vocab_size,
        width=config.hidden_size,
        mlp_width=config.intermediate_size,
        heads=Heads(config.num_attention_heads, config.num_key_value_heads, size),
        attention_scale=getattr(config, "query_pre_attn_scalar", size) ** -0.5,
        activation=_ACTIVATIONS[activation],
        norm_eps=config.rms_norm_eps,
        context_tokens=config.max_position_embeddings,
        tied=getattr(checkpoint.config, "tie_word_embeddings", False),
        windows=tuple(config.sliding_window if k == "sliding_attention" else None for k in kinds),
        rotaries=tuple(rotaries[kind] for kind in kinds),
    )


def _rotary(config: PreTrainedConfig, kind: str, parameters: dict, size: int) -> Rotary:
    if parameters["rope_type"] == "default":
        exponents = torch.arange(0, size, 2, dtype=torch.float32) / size
        return Rotary(1.0 / parameters["rope_theta"] ** exponents, 1.0)
    layer_type = kind if parameters is not config.rope_parameters else None
    return Rotary(*ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config, layer_type=layer_type))

"""Nemotron-H and Nemotron 3: each layer has one sublayer: Mamba2, attention, an MLP or experts."""

from dataclasses import replace

from ..layers.base import Sublayer
from ..layers.layer import Branch, Layer
from ..layers.linear import Linear
from ..layers.norm import RmsNorm
from ..spec import ModelSpec
from . import hybrids, mixtures, parts
from .config import FULL, ModelConfig

_RECURRENCE_FIELDS = (
    "n_groups",
    "mamba_num_heads",
    "ssm_state_size",
    "mamba_head_dim",
    "conv_kernel",
)


def describe(config: ModelConfig) -> ModelSpec:
    config.refuse("sliding_window")
    config.require("mlp_hidden_act", config.text.mlp_hidden_act, ("relu2",))
    size = config.heads.size
    config.require("attention_head_dim", config.get("attention_head_dim", size), (size,))
    kinds = hybrids.layer_types(config, "mlp", "moe")
    layers = tuple(_layer(config, index, kind) for index, kind in enumerate(kinds))
    embeddings = replace(parts.embeddings(config), name="embeddings")
    return ModelSpec(embeddings, layers, _norm(config, "norm_f"), config.context_tokens)


def mtp_layers(config: ModelConfig, first: int) -> tuple[Layer, ...]:
    """Describe the layers of the multi-token prediction head, numbered from `first`."""
    if first:  # A GGUF file folds its attention and its experts into one block after the last.
        experts = _mixer(config, first, "moe")
        norm = _norm(config, f"layers.{first}.post_attention_norm")
        return (Layer(*_layer(config, first, FULL).branches, Branch(norm, experts)),)
    kinds = config.text.mtp_layers_block_type
    for kind in kinds:
        config.require("an MTP layer of the type", kind, (FULL, "mlp", "moe"))
    return tuple(_layer(config, index, kind) for index, kind in enumerate(kinds))


def _norm(config: ModelConfig, name: str) -> RmsNorm:
    return RmsNorm(name, config.text.hidden_size, config.text.layer_norm_epsilon)


def _layer(config: ModelConfig, index: int, kind: str) -> Layer:
    return Layer(Branch(_norm(config, f"layers.{index}.norm"), _mixer(config, index, kind)))


def _mixer(config: ModelConfig, index: int, layer_type: str) -> Sublayer:
    prefix = f"layers.{index}.mixer"
    text = config.text
    if layer_type == FULL:
        return parts.attention(config, index, FULL, prefix, rotary=False)
    if layer_type == "mlp":
        return parts.mlp(config, prefix, text.intermediate_size, "relu2")
    if layer_type == "moe":
        return _experts(config, prefix)
    shape = hybrids.recurrence(config, "mamba2", "mamba_hidden_act", *_RECURRENCE_FIELDS)
    eps = text.layer_norm_epsilon
    return hybrids.mamba2(config, index, "mixer", shape, eps, text.use_conv_bias)


def _experts(config: ModelConfig, prefix: str) -> Sublayer:
    text = config.text
    latent = config.get("moe_latent_size")
    config.require("n_shared_experts", text.n_shared_experts, (1,))
    router = mixtures.sigmoid_router(config, f"{prefix}.gate")
    size = text.moe_intermediate_size
    experts = mixtures.experts(
        router, f"{prefix}.experts", size, "relu2", ("up_proj",), width=latent
    )
    if latent:
        narrow = Linear(prefix, text.hidden_size, fc1_latent_proj=latent)
        widen = Linear(prefix, latent, fc2_latent_proj=text.hidden_size)
        experts = replace(experts, latent=(narrow, widen))
    shared_size = text.moe_shared_expert_intermediate_size
    return replace(
        experts, shared=parts.mlp(config, f"{prefix}.shared_experts", shared_size, "relu2")
    )

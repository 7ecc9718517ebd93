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
    def norm(name: str) -> RmsNorm:
        return RmsNorm(name, config.text.hidden_size, config.text.layer_norm_epsilon)

    config.refuse("sliding_window")
    config.require("mlp_hidden_act", config.text.mlp_hidden_act, ("relu2",))
    size = config.heads.size
    config.require("attention_head_dim", config.get("attention_head_dim", size), (size,))
    layers = tuple(
        Layer(Branch(norm(f"layers.{index}.norm"), _mixer(config, index, kind)))
        for index, kind in enumerate(hybrids.layer_types(config, "mlp", "moe"))
    )
    embeddings = replace(parts.embeddings(config), name="embeddings")
    return ModelSpec(embeddings, layers, norm("norm_f"), config.context_tokens)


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

"""Granite 4: Granite, with Mamba2 in most layers, and a shared MLP beside any experts."""

from dataclasses import replace

from ..layers.base import Sublayer
from ..spec import ModelSpec
from . import granite, hybrids, parts
from .config import FULL, ModelConfig

_RECURRENCE_FIELDS = (
    "mamba_n_groups",
    "mamba_n_heads",
    "mamba_d_state",
    "mamba_d_head",
    "mamba_d_conv",
)


def describe(config: ModelConfig) -> ModelSpec:
    layers = (
        granite.layer(config, index, _mixer(config, index, kind), _feed_forward(config, index))
        for index, kind in enumerate(hybrids.layer_types(config))
    )
    return granite.model(config, layers)


def _mixer(config: ModelConfig, index: int, layer_type: str) -> Sublayer:
    if layer_type == FULL:
        positions = config.get("position_embedding_type", "nope")
        config.require("position_embedding_type", positions, ("nope", "rope"))
        return granite.attention(config, index, rotary=positions == "rope")
    return mamba2(config, index)


def mamba2(config: ModelConfig, index: int) -> Sublayer:
    """Describe a layer's Mamba2 mixer, which Bamba names and configures alike."""
    shape = hybrids.recurrence(config, "mamba2", "hidden_act", *_RECURRENCE_FIELDS)
    text = config.text
    return hybrids.mamba2(config, index, "mamba", shape, text.rms_norm_eps, text.mamba_conv_bias)


def _feed_forward(config: ModelConfig, index: int) -> Sublayer:
    prefix = f"layers.{index}.shared_mlp"
    size = config.text.shared_intermediate_size
    shared = parts.fused_mlp(config, prefix, size, ("input_linear", "output_linear"))
    if not config.get("num_local_experts"):
        return shared
    return replace(granite.experts(config, index), shared=shared)

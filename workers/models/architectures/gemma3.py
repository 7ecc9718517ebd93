"""Gemma 3: a norm on each query and key head, and norms before and after every sublayer."""

from dataclasses import replace

from ..layers.layer import Branch, Layer
from ..layers.norm import RmsNorm
from ..spec import ModelSpec
from . import parts
from .config import ModelConfig

_NORM_OFFSET = 1.0  # the checkpoint stores each norm's weight minus one


def describe(config: ModelConfig) -> ModelSpec:
    return ModelSpec(
        embeddings=parts.embeddings(config, scale=config.text.hidden_size**0.5),
        layers=tuple(
            _layer(config, index, layer_type)
            for index, layer_type in enumerate(config.layer_types())
        ),
        final_norm=parts.norm(config, "norm", _NORM_OFFSET),
        context_tokens=config.context_tokens,
    )


def _layer(config: ModelConfig, index: int, layer_type: str) -> Layer:
    def norm(name: str) -> RmsNorm:
        return parts.norm(config, f"layers.{index}.{name}_layernorm", _NORM_OFFSET)

    attention = replace(
        parts.attention(config, index, layer_type),
        scale=config.text.query_pre_attn_scalar**-0.5,
        head_norms=parts.head_norms(config, index, _NORM_OFFSET),
    )
    return Layer(
        Branch(norm("input"), attention, norm("post_attention")),
        Branch(norm("pre_feedforward"), parts.gated_mlp(config, index), norm("post_feedforward")),
    )

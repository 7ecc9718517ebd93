"""GLM-4: partial, interleaved rotary, a fused MLP, and norms before and after each sublayer."""

from dataclasses import replace

from ..layers.layer import Branch, Layer
from ..layers.norm import RmsNorm
from ..spec import ModelSpec
from . import parts
from .config import FULL, ModelConfig


def describe(config: ModelConfig) -> ModelSpec:
    return parts.model(
        config, (_layer(config, index) for index in range(config.text.num_hidden_layers))
    )


def _layer(config: ModelConfig, index: int) -> Layer:
    def norm(name: str) -> RmsNorm:
        return parts.norm(config, f"layers.{index}.{name}_layernorm")

    rotary = replace(config.rotary(FULL, config.heads.size, partial=True), neighbours=True)
    attention = replace(parts.attention(config, index, FULL, rotary=False), rotary=rotary)
    mlp = parts.fused_mlp(config, f"layers.{index}.mlp", config.text.intermediate_size)
    return Layer(
        Branch(norm("input"), attention, norm("post_self_attn")),
        Branch(norm("post_attention"), mlp, norm("post_mlp")),
    )

"""Granite, dense or with experts.

It is Llama with constants that scale the embeddings, attention scores, residual branches and
logits. Granite 4 reuses the parts here.
"""

from collections.abc import Iterable
from dataclasses import replace

from ..layers.base import Sublayer
from ..layers.experts import Experts
from ..layers.layer import Layer
from ..layers.mixers.attention import Attention
from ..loading.source import ExpertWeights
from ..spec import ModelSpec
from . import mixtures, parts
from .config import FULL, ModelConfig


def describe(config: ModelConfig) -> ModelSpec:
    feed_forward = parts.gated_mlp if config.text.model_type == "granite" else experts
    indices = range(config.text.num_hidden_layers)
    return model(
        config,
        (
            layer(config, index, attention(config, index), feed_forward(config, index))
            for index in indices
        ),
    )


def attention(config: ModelConfig, index: int, rotary: bool = True) -> Attention:
    plain = parts.attention(config, index, FULL, rotary=rotary)
    return replace(plain, scale=config.text.attention_multiplier)


def experts(config: ModelConfig, index: int) -> Experts:
    prefix = f"layers.{index}.block_sparse_moe"
    router = mixtures.softmax_router(config, f"{prefix}.router.layer")
    count = router.routing.experts
    hidden_size = router.inputs
    size = config.text.intermediate_size
    up = ExpertWeights(f"{prefix}.input_linear.weight", count, 2 * size, hidden_size)
    down = ExpertWeights(f"{prefix}.output_linear.weight", count, hidden_size, size)
    return Experts(router, up, config.activation, down)


def layer(config: ModelConfig, index: int, mixer: Sublayer, feed_forward: Sublayer) -> Layer:
    return parts.layer(config, index, mixer, feed_forward, config.text.residual_multiplier)


def model(config: ModelConfig, layers: Iterable[Layer]) -> ModelSpec:
    return ModelSpec(
        embeddings=parts.embeddings(config, config.text.embedding_multiplier),
        layers=tuple(layers),
        final_norm=replace(parts.norm(config, "norm"), scale=1 / config.text.logits_scaling),
        context_tokens=config.context_tokens,
    )

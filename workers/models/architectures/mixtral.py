"""Mixtral: Mistral, with experts in place of its MLPs."""

from ..layers.experts import Experts, Router
from ..layers.layer import Layer
from ..spec import ModelSpec
from . import mixtures, parts
from .config import SLIDING, ModelConfig


def describe(config: ModelConfig) -> ModelSpec:
    layer_types = config.layer_types(default=SLIDING)
    return parts.model(
        config, (_layer(config, index, layer_type) for index, layer_type in enumerate(layer_types))
    )


def experts(config: ModelConfig, index: int, router: Router) -> Experts:
    prefix = f"layers.{index}.block_sparse_moe.experts"
    size = config.text.intermediate_size
    return mixtures.experts(router, prefix, size, config.activation, up=("w1", "w3"), down="w2")


def _layer(config: ModelConfig, index: int, layer_type: str) -> Layer:
    router = mixtures.softmax_router(config, f"layers.{index}.block_sparse_moe.gate")
    attention = parts.attention(config, index, layer_type)
    return parts.layer(config, index, attention, experts(config, index, router))

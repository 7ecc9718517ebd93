"""gpt-oss: attention sinks, windows in alternate layers, and experts with biases and clipping."""

from dataclasses import replace

from ....kernels.experts import ClippedSwiglu
from ..layers.experts import Experts
from ..layers.layer import Layer
from ..loading.source import ExpertWeights
from ..spec import ModelSpec
from . import mixtures, parts
from .config import ModelConfig


def describe(config: ModelConfig) -> ModelSpec:
    return parts.model(
        config,
        (
            _layer(config, index, layer_type)
            for index, layer_type in enumerate(config.layer_types())
        ),
    )


def _layer(config: ModelConfig, index: int, layer_type: str) -> Layer:
    attention = parts.attention(config, index, layer_type)
    attention = replace(attention, sinks=parts.sinks(config, index))
    return parts.layer(config, index, attention, _experts(config, f"layers.{index}.mlp"))


def _experts(config: ModelConfig, prefix: str) -> Experts:
    router = mixtures.softmax_router(config, f"{prefix}.router")
    text = config.text
    count = router.routing.experts
    hidden_size = text.hidden_size
    size = text.intermediate_size
    up = ExpertWeights(
        f"{prefix}.experts.gate_up_proj", count, 2 * size, hidden_size, interleaved=True
    )
    down = ExpertWeights(f"{prefix}.experts.down_proj", count, hidden_size, size)
    # gpt-oss always uses this activation, whatever `hidden_act` says.
    activation = ClippedSwiglu(config.get("swiglu_alpha", 1.702), config.get("swiglu_limit", 7.0))
    return Experts(router, replace(up, transposed=True), activation, replace(down, transposed=True))

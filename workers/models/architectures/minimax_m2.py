"""MiniMax-M2: Mixtral with a sigmoid router, partial rotary, and norms over all heads at once."""

from ....kernels.experts import Routing
from ..layers.experts import Router
from ..layers.layer import Layer
from ..spec import ModelSpec
from . import mixtral, mixtures, parts
from .config import FULL, ModelConfig

# MiniMax's own code reads these fields, while transformers assumes these values for them.
_ASSUMED = {
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "use_qk_norm": True,
    "qk_norm_type": "per_layer",
    "shared_intermediate_size": 0,
    "sliding_window": None,
}


def describe(config: ModelConfig) -> ModelSpec:
    for field, value in _ASSUMED.items():
        config.require(field, config.get(field, value), (value,))
    for attention_type in config.get("attn_type_list", ()):
        config.require("in attn_type_list", attention_type, (1,))
    rotated = int(config.heads.size * config.rope_parameters(FULL).get("partial_rotary_factor", 1))
    config.require("rotary_dim", config.get("rotary_dim", rotated), (rotated,))
    return parts.model(
        config, (_layer(config, index) for index in range(config.text.num_hidden_layers))
    )


def _layer(config: ModelConfig, index: int) -> Layer:
    prefix = f"layers.{index}.block_sparse_moe"
    routing = Routing(*mixtures.counts(config), "sigmoid")
    router = Router(
        f"{prefix}.gate", config.text.hidden_size, routing, f"{prefix}.e_score_correction_bias"
    )
    attention = parts.projection_normed_attention(config, index, FULL)
    return parts.layer(config, index, attention, mixtral.experts(config, index, router))

"""DeepSeek-V2 and V3, Kimi K2, GLM-4.7-Flash: latent attention, and experts after dense layers."""

from dataclasses import replace

from transformers.modeling_rope_utils import yarn_apply_mscale

from ....kernels.interface import Heads
from ..layers.layer import Layer
from ..layers.linear import Linear
from ..layers.mixers.latent import Expansion, LatentAttention
from ..layers.norm import RmsNorm
from ..spec import ModelSpec
from . import mixtures, parts
from .config import FULL, ModelConfig

_LATENT_EPS = 1e-6  # as in transformers, whatever `rms_norm_eps` is


def describe(config: ModelConfig) -> ModelSpec:
    config.require("moe_layer_freq", config.get("moe_layer_freq", 1), (1,))
    kinds = config.get("mlp_layer_types") or [
        "dense" if index < config.get("first_k_dense_replace", 0) else "sparse"
        for index in range(config.text.num_hidden_layers)
    ]
    return parts.model(config, (layer(config, index, kind) for index, kind in enumerate(kinds)))


def layer(config: ModelConfig, index: int, kind: str) -> Layer:
    config.require("the MLP type", kind, ("dense", "sparse"))
    feed_forward = parts.gated_mlp if kind == "dense" else mixtures.deepseek_experts
    return parts.layer(config, index, _attention(config, index), feed_forward(config, index))


def _attention(config: ModelConfig, index: int) -> LatentAttention:
    config.refuse("attn_logit_softcapping", "use_bidirectional_attention")
    prefix = f"layers.{index}.self_attn"
    text = config.text
    hidden_size = config.text.hidden_size
    heads = text.num_attention_heads
    latent_size = text.kv_lora_rank
    rope_size = text.qk_rope_head_dim
    nope_size = text.qk_nope_head_dim
    value_size = text.v_head_dim
    queries = {"q_proj": heads * (nope_size + rope_size)}
    interleaved = text.model_type == "deepseek_v2" or text.rope_interleave
    query_up = None
    if rank := text.q_lora_rank:  # the queries pass through a low-rank bottleneck
        norm = RmsNorm(f"{prefix}.q_a_layernorm", rank, _LATENT_EPS)
        query_up = norm, Linear(prefix, rank, q_b_proj=queries["q_proj"])
        queries = {"q_a_proj": rank}
    return LatentAttention(
        layer=index,
        heads=Heads(heads, 1, rope_size + latent_size, latent_size),
        scale=yarn_apply_mscale(text.rope_parameters, (nope_size + rope_size) ** -0.5),
        rotary=replace(config.rotary(FULL, rope_size), neighbours=bool(interleaved)),
        window=None,
        qkv=Linear(prefix, hidden_size, **queries, kv_a_proj_with_mqa=latent_size + rope_size),
        output=Linear(prefix, heads * value_size, o_proj=hidden_size),
        query_up=query_up,
        latent_norm=RmsNorm(f"{prefix}.kv_a_layernorm", latent_size, _LATENT_EPS),
        expansion=Expansion(f"{prefix}.kv_b_proj", heads, latent_size, nope_size, value_size),
    )

"""Layers under Llama's names and config fields, which most families keep.

A family that differs in a field changes it with `dataclasses.replace`.
"""

from collections.abc import Iterable

from ..layers.attention import Attention
from ..layers.base import Sublayer
from ..layers.embeddings import Embeddings
from ..layers.layer import Branch, Layer
from ..layers.linear import Linear
from ..layers.mlp import GatedMlp
from ..layers.norm import RmsNorm
from ..spec import ModelSpec
from .config import ModelConfig


def norm(config: ModelConfig, name: str, offset: float = 0.0) -> RmsNorm:
    return RmsNorm(name, config.text.hidden_size, config.text.rms_norm_eps, offset)


def head_norms(config: ModelConfig, index: int, offset: float = 0.0) -> tuple[RmsNorm, RmsNorm]:
    at, size, eps = f"layers.{index}.self_attn", config.heads.size, config.text.rms_norm_eps
    return RmsNorm(f"{at}.q_norm", size, eps, offset), RmsNorm(f"{at}.k_norm", size, eps, offset)


def attention(config: ModelConfig, index: int, layer_type: str) -> Attention:
    config.refuse("attn_logit_softcapping", "use_bidirectional_attention")
    at, hidden, heads = f"layers.{index}.self_attn", config.text.hidden_size, config.heads
    queries, kv = heads.queries * heads.size, heads.kv * heads.size
    return Attention(
        layer=index,
        heads=heads,
        scale=heads.size**-0.5,
        window=config.window(layer_type),
        rotary=config.rotary(layer_type, heads.size),
        qkv=Linear(at, hidden, q_proj=queries, k_proj=kv, v_proj=kv),
        output=Linear(at, queries, o_proj=hidden),
    )


def gated_mlp(config: ModelConfig, index: int) -> GatedMlp:
    at, hidden, size = f"layers.{index}.mlp", config.text.hidden_size, config.text.intermediate_size
    gate_up = Linear(at, hidden, gate_proj=size, up_proj=size)
    return GatedMlp(gate_up, config.activation, Linear(at, size, down_proj=hidden))


def layer(config: ModelConfig, index: int, mixer: Sublayer, feed_forward: Sublayer) -> Layer:
    return Layer(
        Branch(norm(config, f"layers.{index}.input_layernorm"), mixer),
        Branch(norm(config, f"layers.{index}.post_attention_layernorm"), feed_forward),
    )


def embeddings(config: ModelConfig, scale: float = 1.0) -> Embeddings:
    config.refuse("final_logit_softcapping")
    text = config.text
    return Embeddings("embed_tokens", text.vocab_size, text.hidden_size, config.tied, scale)


def model(config: ModelConfig, layers: Iterable[Layer]) -> ModelSpec:
    return ModelSpec(embeddings(config), tuple(layers), norm(config, "norm"), config.context_tokens)

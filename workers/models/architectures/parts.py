"""Layers under Llama's names and config fields, which most families keep.

A family that differs in a field changes it with `dataclasses.replace`.
"""

from collections.abc import Iterable

from ....kernels.interface import Activation
from ..layers.attention import Attention, GatedAttention, ProjectionNormedAttention
from ..layers.base import Sublayer
from ..layers.embeddings import Embeddings
from ..layers.layer import Branch, Layer
from ..layers.linear import Linear
from ..layers.mlp import GatedMlp, Mlp
from ..layers.norm import RmsNorm
from ..layers.vector import Vector
from ..spec import ModelSpec
from .config import ModelConfig


def norm(config: ModelConfig, name: str, offset: float = 0.0) -> RmsNorm:
    return RmsNorm(name, config.text.hidden_size, config.text.rms_norm_eps, offset)


def head_norms(config: ModelConfig, index: int, offset: float = 0.0) -> tuple[RmsNorm, RmsNorm]:
    at = f"layers.{index}.self_attn"
    size = config.heads.size
    eps = config.text.rms_norm_eps
    return RmsNorm(f"{at}.q_norm", size, eps, offset), RmsNorm(f"{at}.k_norm", size, eps, offset)


def sinks(config: ModelConfig, index: int) -> Vector:
    return Vector(f"layers.{index}.self_attn.sinks", config.heads.queries)


def attention(
    config: ModelConfig,
    index: int,
    layer_type: str,
    at: str | None = None,
    *,
    rotary: bool = True,
    partial: bool = False,
) -> Attention:
    config.refuse("attn_logit_softcapping")
    if config.get("use_bidirectional_attention") != "vision":  # which leaves text causal
        config.refuse("use_bidirectional_attention")
    at = at or f"layers.{index}.self_attn"
    hidden = config.text.hidden_size
    heads = config.heads
    queries = heads.queries * heads.size
    kv = heads.kv * heads.size
    return Attention(
        layer=index,
        heads=heads,
        scale=heads.size**-0.5,
        window=config.window(layer_type),
        rotary=config.rotary(layer_type, heads.size, partial) if rotary else None,
        qkv=Linear(at, hidden, q_proj=queries, k_proj=kv, v_proj=kv),
        output=Linear(at, queries, o_proj=hidden),
    )


def projection_normed_attention(config: ModelConfig, index: int, layer_type: str) -> Attention:
    at = f"layers.{index}.self_attn"
    heads = config.heads
    eps = config.text.rms_norm_eps
    return ProjectionNormedAttention.like(
        attention(config, index, layer_type, partial=True),
        query_norm=RmsNorm(f"{at}.q_norm", heads.queries * heads.size, eps),
        key_norm=RmsNorm(f"{at}.k_norm", heads.kv * heads.size, eps),
    )


def gated_attention(
    config: ModelConfig, index: int, layer_type: str, norm_offset: float
) -> Attention:
    at = f"layers.{index}.self_attn"
    hidden = config.text.hidden_size
    heads = config.heads
    queries = heads.queries * heads.size
    kv = heads.kv * heads.size
    return GatedAttention.like(
        attention(config, index, layer_type, partial=True),
        qkv=Linear(at, hidden, k_proj=kv, v_proj=kv, q_proj=2 * queries),
        head_norms=head_norms(config, index, norm_offset),
    )


def gated_mlp(
    config: ModelConfig, index: int, name: str = "mlp", size: int | None = None
) -> GatedMlp:
    at = f"layers.{index}.{name}"
    hidden = config.text.hidden_size
    size = size or config.text.intermediate_size
    gate_up = Linear(at, hidden, gate_proj=size, up_proj=size)
    return GatedMlp(gate_up, config.activation, Linear(at, size, down_proj=hidden))


def fused_mlp(
    config: ModelConfig, at: str, size: int, names: tuple[str, str] = ("gate_up_proj", "down_proj")
) -> GatedMlp:
    """The gate and the up projection are stored as one matrix, the gate first."""
    hidden = config.text.hidden_size
    gate_up, down = names
    first = Linear(at, hidden, **{gate_up: 2 * size})
    second = Linear(at, size, **{down: hidden})
    return GatedMlp(first, config.activation, second)


def mlp(config: ModelConfig, at: str, size: int, activation: Activation) -> Mlp:
    hidden = config.text.hidden_size
    return Mlp(Linear(at, hidden, up_proj=size), activation, Linear(at, size, down_proj=hidden))


def layer(
    config: ModelConfig,
    index: int,
    mixer: Sublayer,
    feed_forward: Sublayer,
    multiplier: float = 1.0,
) -> Layer:
    def branch(name: str, sublayer: Sublayer) -> Branch:
        return Branch(norm(config, f"layers.{index}.{name}"), sublayer, multiplier=multiplier)

    return Layer(branch("input_layernorm", mixer), branch("post_attention_layernorm", feed_forward))


def embeddings(config: ModelConfig, scale: float = 1.0) -> Embeddings:
    config.refuse("final_logit_softcapping")
    text = config.text
    return Embeddings("embed_tokens", text.vocab_size, text.hidden_size, config.tied, scale)


def model(config: ModelConfig, layers: Iterable[Layer]) -> ModelSpec:
    return ModelSpec(embeddings(config), tuple(layers), norm(config, "norm"), config.context_tokens)

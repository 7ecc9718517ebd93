"""Builds layers from Llama's tensor names and config fields, which most families use.

A family that differs in one attribute changes it with `dataclasses.replace`. `index` is a layer's
number, and `prefix` is a module's name in the checkpoint, such as `layers.0.mlp`.
"""

from collections.abc import Iterable

from ....kernels.linear import Activation
from ..layers.base import Sublayer
from ..layers.embeddings import Embeddings
from ..layers.layer import Branch, Layer
from ..layers.linear import Linear
from ..layers.mixers.attention import Attention, GatedAttention, ProjectionNormedAttention
from ..layers.mlp import GatedMlp, Mlp
from ..layers.norm import RmsNorm
from ..layers.vector import Vector
from ..spec import ModelSpec
from .config import ModelConfig


def norm(config: ModelConfig, name: str, offset: float = 0.0) -> RmsNorm:
    """Describe an RMSNorm over the hidden state. `offset` is added to its stored weight."""
    return RmsNorm(name, config.text.hidden_size, config.text.rms_norm_eps, offset)


def head_norms(config: ModelConfig, index: int, offset: float = 0.0) -> tuple[RmsNorm, RmsNorm]:
    """Describe the norms of each query head and each key head."""
    prefix = f"layers.{index}.self_attn"
    size = config.heads.size
    eps = config.text.rms_norm_eps
    return RmsNorm(f"{prefix}.q_norm", size, eps, offset), RmsNorm(
        f"{prefix}.k_norm", size, eps, offset
    )


def sinks(config: ModelConfig, index: int) -> Vector:
    """Describe a layer's attention sinks: one learned logit for each head."""
    return Vector(f"layers.{index}.self_attn.sinks", config.heads.queries)


def attention(
    config: ModelConfig,
    index: int,
    layer_type: str,
    prefix: str | None = None,
    *,
    rotary: bool = True,
    partial: bool = False,
) -> Attention:
    """Describe grouped-query attention. `partial` lets the config rotate only part of a head."""
    config.refuse("attn_logit_softcapping")
    if config.get("use_bidirectional_attention") != "vision":  # "vision" leaves text causal
        config.refuse("use_bidirectional_attention")
    prefix = prefix or f"layers.{index}.self_attn"
    hidden_size = config.text.hidden_size
    heads = config.heads
    queries = heads.queries * heads.size
    kv = heads.kv * heads.size
    return Attention(
        layer=index,
        heads=heads,
        scale=heads.size**-0.5,
        window=config.window(layer_type),
        rotary=config.rotary(layer_type, heads.size, partial) if rotary else None,
        qkv=Linear(prefix, hidden_size, q_proj=queries, k_proj=kv, v_proj=kv),
        output=Linear(prefix, queries, o_proj=hidden_size),
    )


def projection_normed_attention(config: ModelConfig, index: int, layer_type: str) -> Attention:
    """Describe attention with one norm over all query heads and one over all key heads."""
    prefix = f"layers.{index}.self_attn"
    heads = config.heads
    eps = config.text.rms_norm_eps
    return ProjectionNormedAttention.like(
        attention(config, index, layer_type, partial=True),
        query_norm=RmsNorm(f"{prefix}.q_norm", heads.queries * heads.size, eps),
        key_norm=RmsNorm(f"{prefix}.k_norm", heads.kv * heads.size, eps),
    )


def gated_attention(
    config: ModelConfig, index: int, layer_type: str, norm_offset: float
) -> Attention:
    """Describe attention whose query projection also gives a gate for each head's output."""
    prefix = f"layers.{index}.self_attn"
    hidden_size = config.text.hidden_size
    heads = config.heads
    queries = heads.queries * heads.size
    kv = heads.kv * heads.size
    return GatedAttention.like(
        attention(config, index, layer_type, partial=True),
        qkv=Linear(prefix, hidden_size, k_proj=kv, v_proj=kv, q_proj=2 * queries),
        head_norms=head_norms(config, index, norm_offset),
    )


def gated_mlp(
    config: ModelConfig, index: int, name: str = "mlp", size: int | None = None
) -> GatedMlp:
    """Describe an MLP with separate gate, up and down projections."""
    prefix = f"layers.{index}.{name}"
    hidden_size = config.text.hidden_size
    size = size or config.text.intermediate_size
    gate_up = Linear(prefix, hidden_size, gate_proj=size, up_proj=size)
    return GatedMlp(gate_up, config.activation, Linear(prefix, size, down_proj=hidden_size))


def fused_mlp(
    config: ModelConfig,
    prefix: str,
    size: int,
    names: tuple[str, str] = ("gate_up_proj", "down_proj"),
) -> GatedMlp:
    """Describe a gated MLP whose gate and up projections are stored as one matrix, gate first."""
    hidden_size = config.text.hidden_size
    gate_up_name, down_name = names
    gate_up = Linear(prefix, hidden_size, **{gate_up_name: 2 * size})
    down = Linear(prefix, size, **{down_name: hidden_size})
    return GatedMlp(gate_up, config.activation, down)


def mlp(config: ModelConfig, prefix: str, size: int, activation: Activation) -> Mlp:
    """Describe an MLP with no gate."""
    hidden_size = config.text.hidden_size
    return Mlp(
        Linear(prefix, hidden_size, up_proj=size),
        activation,
        Linear(prefix, size, down_proj=hidden_size),
    )


def layer(
    config: ModelConfig,
    index: int,
    mixer: Sublayer,
    feed_forward: Sublayer,
    multiplier: float = 1.0,
) -> Layer:
    """Describe a pre-norm layer. `multiplier` scales what each sublayer adds to the residual."""

    def branch(name: str, sublayer: Sublayer) -> Branch:
        return Branch(norm(config, f"layers.{index}.{name}"), sublayer, multiplier=multiplier)

    return Layer(branch("input_layernorm", mixer), branch("post_attention_layernorm", feed_forward))


def embeddings(config: ModelConfig, scale: float = 1.0) -> Embeddings:
    config.refuse("final_logit_softcapping")
    text = config.text
    return Embeddings("embed_tokens", text.vocab_size, text.hidden_size, config.tied, scale)


def model(config: ModelConfig, layers: Iterable[Layer]) -> ModelSpec:
    """Describe a whole decoder: these layers, between Llama's embeddings and final norm."""
    return ModelSpec(embeddings(config), tuple(layers), norm(config, "norm"), config.context_tokens)

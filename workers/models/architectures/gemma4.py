"""Gemma 4: wider heads in full-attention layers.

Some sizes add experts, layers that share an earlier layer's KV, and per-layer embeddings.
"""

from dataclasses import replace

from ....kernels.experts import Routing
from ..layers.base import Sublayer
from ..layers.embeddings import Embeddings
from ..layers.experts import ResidualRouter
from ..layers.layer import Branch, Layer, ParallelSublayers
from ..layers.linear import Linear
from ..layers.mixers.attention import Attention, KeysAsValuesAttention, SharedKvAttention
from ..layers.norm import RmsNorm, UnweightedNorm
from ..layers.per_layer import PerLayerGate, PerLayerInputs, ScaledLayer
from ..layers.vector import Vector
from ..spec import ModelSpec
from . import mixtures, parts
from .config import FULL, ModelConfig


def describe(config: ModelConfig) -> ModelSpec:
    text = config.text
    types = config.layer_types()
    # The last layers may read earlier layers' KV, so one layer of each type must keep its own.
    min_caching_layers = max(map(types.index, types)) + 1
    shared_layers = config.get("num_kv_shared_layers", 0)
    config.require(
        "num_kv_shared_layers", shared_layers, range(len(types) - min_caching_layers + 1)
    )
    hidden_size = text.hidden_size
    logit_cap = text.final_logit_softcapping
    return ModelSpec(
        embeddings=Embeddings(
            "embed_tokens", text.vocab_size, hidden_size, config.tied, hidden_size**0.5, logit_cap
        ),
        layers=tuple(
            layer(replace(config, text=layer_config), index, len(types) - shared_layers)
            for index, layer_config in enumerate(text.per_layer_config)
        ),
        final_norm=parts.norm(config, "norm"),
        context_tokens=config.context_tokens,
    )


def layer(config: ModelConfig, index: int, caching_layers: int) -> Layer:
    """Describe one layer. Only the first `caching_layers` layers store their own KV."""

    def norm(name: str) -> RmsNorm:
        return parts.norm(config, f"layers.{index}.{name}_layernorm")

    text = config.text
    has_per_layer_inputs = bool(config.get("hidden_size_per_layer_input"))
    mlp_size = text.intermediate_size
    if text.use_double_wide_mlp and index >= caching_layers:
        mlp_size *= 2
    mlp: Sublayer = parts.gated_mlp(config, index, size=mlp_size)
    if config.get("enable_moe_block"):
        mlp = _beside_experts(config, index, mlp)
    return ScaledLayer(
        Branch(norm("input"), _attention(config, index, caching_layers), norm("post_attention")),
        Branch(norm("pre_feedforward"), mlp, norm("post_feedforward")),
        scalar=Vector(f"layers.{index}.layer_scalar", 1),
        inputs=_per_layer_inputs(config) if has_per_layer_inputs and index == 0 else None,
        gate=_per_layer_gate(config, index) if has_per_layer_inputs else None,
    )


def _attention(config: ModelConfig, index: int, caching_layers: int) -> Attention:
    prefix = f"layers.{index}.self_attn"
    hidden_size = config.text.hidden_size
    heads = config.heads
    queries = heads.queries * heads.size
    kv = heads.kv * heads.size
    types = config.layer_types()
    value_norm = UnweightedNorm(heads.size, config.text.rms_norm_eps)
    norms = (*parts.head_norms(config, index), value_norm)
    attention = replace(parts.attention(config, index, types[index]), scale=1.0, head_norms=norms)
    if index >= caching_layers:
        return SharedKvAttention.like(
            attention,
            layer=max(other for other in range(caching_layers) if types[other] == types[index]),
            qkv=Linear(prefix, hidden_size, q_proj=queries),
            head_norms=norms[:1],
        )
    if config.text.attention_k_eq_v and types[index] == FULL:
        return KeysAsValuesAttention.like(
            attention, qkv=Linear(prefix, hidden_size, q_proj=queries, k_proj=kv)
        )
    return attention


def _beside_experts(config: ModelConfig, index: int, mlp: Sublayer) -> Sublayer:
    """Return a feed-forward that adds the outputs of `mlp` and of a mixture of experts."""

    def norm(name: str, branch: int) -> RmsNorm:
        return parts.norm(config, f"{prefix}.{name}_feedforward_layernorm_{branch}")

    prefix = f"layers.{index}"
    text = config.text
    router = ResidualRouter(
        f"{prefix}.router.proj",
        text.hidden_size,
        Routing(*mixtures.counts(config)),
        expert_scales=f"{prefix}.router.per_expert_scale",
        input_scale=f"{prefix}.router.scale",
        eps=text.rms_norm_eps,
    )
    size = text.moe_intermediate_size
    experts = mixtures.experts(router, f"{prefix}.experts", size, config.activation)
    return ParallelSublayers(mlp, norm("post", 1), norm("pre", 2), experts, norm("post", 2))


def _per_layer_inputs(config: ModelConfig) -> PerLayerInputs:
    text = config.text
    size = config.text.hidden_size_per_layer_input
    config.require("vocab_size_per_layer_input", text.vocab_size_per_layer_input, [text.vocab_size])
    return PerLayerInputs(
        table="embed_tokens_per_layer",
        projection="per_layer_model_projection",
        norm=RmsNorm("per_layer_projection_norm", size, text.rms_norm_eps),
        vocabulary=text.vocab_size,
        hidden_size=text.hidden_size,
        width=text.num_hidden_layers * size,
    )


def _per_layer_gate(config: ModelConfig, index: int) -> PerLayerGate:
    prefix = f"layers.{index}"
    text = config.text
    size = config.text.hidden_size_per_layer_input
    return PerLayerGate(
        layer=index,
        layers=text.num_hidden_layers,
        gate=Linear(prefix, text.hidden_size, per_layer_input_gate=size),
        activation=config.activation,
        output=Linear(prefix, size, per_layer_projection=text.hidden_size),
        norm=parts.norm(config, f"{prefix}.post_per_layer_input_norm"),
    )

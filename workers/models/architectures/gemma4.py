"""Gemma 4: wider heads in full layers, and by size experts, shared KV and per-layer embeddings."""

from dataclasses import replace

from ....kernels.experts import Routing
from ..layers.attention import Attention, BorrowingAttention, KeyValuedAttention
from ..layers.base import Sublayer
from ..layers.embeddings import Embeddings
from ..layers.experts import ResidualRouter
from ..layers.layer import Branch, Layer, SideBySide
from ..layers.linear import Linear
from ..layers.norm import RmsNorm, UnweightedNorm
from ..layers.per_layer import PerLayerGate, PerLayerInputs, ScaledLayer
from ..layers.vector import Vector
from ..spec import ModelSpec
from . import mixtures, parts
from .config import FULL, ModelConfig


def describe(config: ModelConfig) -> ModelSpec:
    text = config.text
    types = config.layer_types()
    lenders = max(map(types.index, types)) + 1  # the first layers that include every type
    shared = config.get("num_kv_shared_layers", 0)
    config.require("num_kv_shared_layers", shared, range(len(types) - lenders + 1))
    hidden = text.hidden_size
    cap = text.final_logit_softcapping
    return ModelSpec(
        embeddings=Embeddings(
            "embed_tokens", text.vocab_size, hidden, config.tied, hidden**0.5, cap
        ),
        layers=tuple(
            _layer(replace(config, text=own), index, len(types) - shared)
            for index, own in enumerate(text.per_layer_config)
        ),
        final_norm=parts.norm(config, "norm"),
        context_tokens=config.context_tokens,
    )


def _layer(config: ModelConfig, index: int, caching_layers: int) -> Layer:
    def norm(name: str) -> RmsNorm:
        return parts.norm(config, f"layers.{index}.{name}_layernorm")

    text = config.text
    small = bool(config.get("hidden_size_per_layer_input"))
    doubled = text.use_double_wide_mlp and index >= caching_layers
    mlp: Sublayer = parts.gated_mlp(config, index, size=text.intermediate_size * (1 + doubled))
    if config.get("enable_moe_block"):
        mlp = _beside_experts(config, index, mlp)
    return ScaledLayer(
        Branch(norm("input"), _attention(config, index, caching_layers), norm("post_attention")),
        Branch(norm("pre_feedforward"), mlp, norm("post_feedforward")),
        scalar=Vector(f"layers.{index}.layer_scalar", 1),
        inputs=_per_layer_inputs(config) if small and index == 0 else None,
        gate=_per_layer_gate(config, index) if small else None,
    )


def _attention(config: ModelConfig, index: int, caching_layers: int) -> Attention:
    at = f"layers.{index}.self_attn"
    hidden = config.text.hidden_size
    heads = config.heads
    queries = heads.queries * heads.size
    kv = heads.kv * heads.size
    types = config.layer_types()
    norms = *parts.head_norms(config, index), UnweightedNorm(heads.size, config.text.rms_norm_eps)
    attention = replace(parts.attention(config, index, types[index]), scale=1.0, head_norms=norms)
    if index >= caching_layers:
        return BorrowingAttention.like(
            attention,
            layer=max(i for i in range(caching_layers) if types[i] == types[index]),
            qkv=Linear(at, hidden, q_proj=queries),
            head_norms=norms[:1],
        )
    if config.text.attention_k_eq_v and types[index] == FULL:
        return KeyValuedAttention.like(attention, qkv=Linear(at, hidden, q_proj=queries, k_proj=kv))
    return attention


def _beside_experts(config: ModelConfig, index: int, mlp: Sublayer) -> Sublayer:
    def norm(name: str, branch: int) -> RmsNorm:
        return parts.norm(config, f"{at}.{name}_feedforward_layernorm_{branch}")

    at = f"layers.{index}"
    text = config.text
    router = ResidualRouter(
        f"{at}.router.proj",
        text.hidden_size,
        Routing(*mixtures.counts(config)),
        expert_scales=f"{at}.router.per_expert_scale",
        input_scale=f"{at}.router.scale",
        eps=text.rms_norm_eps,
    )
    size = text.moe_intermediate_size
    experts = mixtures.experts(router, f"{at}.experts", size, config.activation)
    return SideBySide(mlp, norm("post", 1), norm("pre", 2), experts, norm("post", 2))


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
    at = f"layers.{index}"
    text = config.text
    size = config.text.hidden_size_per_layer_input
    return PerLayerGate(
        layer=index,
        layers=text.num_hidden_layers,
        gate=Linear(at, text.hidden_size, per_layer_input_gate=size),
        activation=config.activation,
        output=Linear(at, size, per_layer_projection=text.hidden_size),
        norm=parts.norm(config, f"{at}.post_per_layer_input_norm"),
    )

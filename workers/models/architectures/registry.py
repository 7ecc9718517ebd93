"""The table of supported decoder families, by the config's `model_type`."""

from collections.abc import Callable

from ..checkpoint import Checkpoint, ModelError
from ..spec import ModelSpec
from . import (
    deepseek_v3,
    gemma3,
    gemma4,
    glm4,
    glm4_moe,
    gpt_oss,
    granite,
    granitemoehybrid,
    llama,
    minimax_m2,
    ministral3,
    mistral,
    mixtral,
    nemotron_h,
    phi3,
    qwen3,
    qwen3_5,
    qwen3_moe,
)
from .config import ModelConfig, require

ARCHITECTURES: dict[str, Callable[[ModelConfig], ModelSpec]] = {
    "llama": llama.describe,
    "mistral": mistral.describe,
    "qwen2": llama.describe,
    "qwen2_vl_text": llama.describe,
    "qwen2_5_vl_text": llama.describe,
    "qwen3": qwen3.describe,
    "qwen3_vl_text": qwen3.describe,
    "qwen3_moe": qwen3_moe.describe,
    "qwen3_vl_moe_text": qwen3_moe.describe,
    "mixtral": mixtral.describe,
    "granite": granite.describe,
    "granitemoe": granite.describe,
    "glm4_moe": glm4_moe.describe,
    "minimax_m2": minimax_m2.describe,
    "gpt_oss": gpt_oss.describe,
    "gemma3_text": gemma3.describe,
    "gemma4_text": gemma4.describe,
    "gemma4_unified_text": gemma4.describe,
    "phi3": phi3.describe,
    "ministral3": ministral3.describe,
    "glm4": glm4.describe,
    "deepseek_v3": deepseek_v3.describe,
    "glm4_moe_lite": deepseek_v3.describe,
    "qwen3_5_text": qwen3_5.describe,
    "qwen3_5_moe_text": qwen3_5.describe,
    "granitemoehybrid": granitemoehybrid.describe,
    "nemotron_h": nemotron_h.describe,
}
WRAPPERS = (  # multimodal types, whose decoder's config is under `text_config`
    "gemma3",
    "gemma4",
    "gemma4_unified",
    "idefics3",
    "kimi_k25",
    "llava",
    "mistral3",
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_vl_moe",
)
_HEADS = ("CausalLM", "ConditionalGeneration")


def describe(checkpoint: Checkpoint) -> ModelSpec:
    """Describe the checkpoint's decoder from its config. Raises `ModelError` if unsupported."""
    name = checkpoint.name
    raw_config = checkpoint.raw_config
    if index_topk := (raw_config.get("text_config") or raw_config).get("index_topk"):
        raise ModelError(
            f"model {name!r} has the architecture {raw_config.get('model_type')!r} with index_topk "
            f"{index_topk}; an indexer that chooses which keys to attend to is not supported"
        )
    require(name, "the architecture", raw_config.get("model_type"), (*ARCHITECTURES, *WRAPPERS))
    for architecture in raw_config.get("architectures") or ():
        require(name, "the head", architecture.rpartition("For")[2], _HEADS)
    checkpoint.quantisation  # noqa: B018 (refuses a kind that cannot be read)
    text = checkpoint.config.get_text_config()
    require(name, "the text architecture", text.model_type, ARCHITECTURES)
    if text.is_heterogeneous and ARCHITECTURES[text.model_type] is not gemma4.describe:
        raise ModelError(f"model {name!r} has per_layer_config; supported only for Gemma 4")
    tied = getattr(checkpoint.config, "tie_word_embeddings", False)
    return ARCHITECTURES[text.model_type](ModelConfig(name, text, tied))

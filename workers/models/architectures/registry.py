"""The served families, by `model_type`."""

from collections.abc import Callable

from ..checkpoint import Checkpoint
from ..spec import ModelSpec
from . import (
    gemma3,
    glm4_moe,
    gpt_oss,
    granite,
    llama,
    minimax_m2,
    mistral,
    mixtral,
    qwen3,
    qwen3_moe,
)
from .config import ModelConfig, require

ARCHITECTURES: dict[str, Callable[[ModelConfig], ModelSpec]] = {
    "llama": llama.describe,
    "mistral": mistral.describe,
    "qwen2": llama.describe,
    "qwen3": qwen3.describe,
    "qwen3_moe": qwen3_moe.describe,
    "qwen3_vl_moe_text": qwen3_moe.describe,
    "mixtral": mixtral.describe,
    "granite": granite.describe,
    "granitemoe": granite.describe,
    "glm4_moe": glm4_moe.describe,
    "minimax_m2": minimax_m2.describe,
    "gpt_oss": gpt_oss.describe,
    "gemma3_text": gemma3.describe,
}
WRAPPERS = (  # hold a decoder's config under `text_config`
    "gemma3",
    "idefics3",
    "qwen3_vl_moe",
)
_HEADS = ("CausalLM", "ConditionalGeneration")


def describe(checkpoint: Checkpoint) -> ModelSpec:
    """Reads only the config, and raises `ModelError` for a model that the decoder cannot run."""
    name, raw = checkpoint.name, checkpoint.raw_config
    require(name, "the architecture", raw.get("model_type"), (*ARCHITECTURES, *WRAPPERS))
    for architecture in raw.get("architectures") or ():
        require(name, "the head", architecture.rpartition("For")[2], _HEADS)
    text = checkpoint.config.get_text_config()
    require(name, "the text architecture", text.model_type, ARCHITECTURES)
    tied = getattr(checkpoint.config, "tie_word_embeddings", False)
    return ARCHITECTURES[text.model_type](ModelConfig(name, text, tied))

"""The table of supported encoder families, by the config's `model_type`."""

from ..checkpoint import Checkpoint, GgufCheckpoint, ModelError
from .base import Encoder, require
from .bert import Bert, DistilBert, Roberta
from .decoders import DecoderEncoder
from .modernbert import ModernBert
from .mpnet import Mpnet

FAMILIES: dict[str, type[Encoder]] = {
    "bert": Bert,
    "roberta": Roberta,
    "xlm-roberta": Roberta,
    "camembert": Roberta,
    "mpnet": Mpnet,
    "distilbert": DistilBert,
    "modernbert": ModernBert,
    "llama": DecoderEncoder,
    "mistral": DecoderEncoder,
    "mixtral": DecoderEncoder,
    "qwen2": DecoderEncoder,
    "qwen3": DecoderEncoder,
    "qwen3_moe": DecoderEncoder,
    "gemma2": DecoderEncoder,
    "gemma3_text": DecoderEncoder,
    "phi3": DecoderEncoder,
    "smollm3": DecoderEncoder,
    "ministral3": DecoderEncoder,
    "glm4": DecoderEncoder,
    "gpt_oss": DecoderEncoder,
    "deepseek_v2": DecoderEncoder,
    "deepseek_v3": DecoderEncoder,
}


def is_encoder(checkpoint: Checkpoint) -> bool:
    """Return whether the checkpoint is meant to embed, rerank or classify, and not to generate."""
    family = FAMILIES.get(checkpoint.raw_config.get("model_type", ""))
    if family and not family.may_generate(checkpoint):
        return True
    has_modules = (checkpoint.folder / "modules.json").is_file()
    return has_modules and not isinstance(checkpoint, GgufCheckpoint)


def family_of(checkpoint: Checkpoint) -> type[Encoder]:
    """Return the checkpoint's encoder class, or raise `ModelError` if it is not supported."""
    if isinstance(checkpoint, GgufCheckpoint):
        raise ModelError(f"encoder {checkpoint.name!r} is a GGUF file; encoders need safetensors")
    require(checkpoint, "model_type", None, list(FAMILIES))
    family = FAMILIES[checkpoint.raw_config["model_type"]]
    family.check(checkpoint)
    return family

"""Finds what a checkpoint says about images: its family, its processor and its chat template."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .files import read_json

# The family of each model type. A router lays out a family's tokens in
# `router/frontend/images/layouts.py`, and its tower is `workers/models/vision/towers/FAMILY.py`.
FAMILIES = {
    "gemma3": "gemma3",
    "gemma4": "gemma4",
    "gemma4_unified": "gemma4_unified",
    "idefics3": "idefics3",
    "llava": "llava",
    "mistral3": "pixtral",
    "qwen2_vl": "qwen",
    "qwen2_5_vl": "qwen",
    "qwen3_vl": "qwen",
    "qwen3_vl_moe": "qwen",
    "qwen3_5": "qwen",
    "qwen3_5_moe": "qwen",
}
_LLAVA_TOWERS = {"clip_vision_model": "llava", "siglip_vision_model": "llava", "pixtral": "pixtral"}


@dataclass(frozen=True)
class VisionFiles:
    """The parts of a checkpoint that describe its images."""

    family: str
    config: Any  # transformers' config of the whole model, with `vision_config` and `text_config`
    processor: dict[str, Any]  # the image processor's settings, without its class's defaults
    chat_template: str | None = None  # the processor's, which replaces the tokenizer's


@dataclass(frozen=True)
class NoVision:
    """The model takes no images."""

    reason: str = ""  # empty for a model that was made for text alone


def read_vision(folder: Path, config: Any) -> VisionFiles | NoVision:
    """Read a checkpoint in the Hugging Face layout, whose `config` has a `vision_config`."""
    model_type = config.model_type
    if model_type not in FAMILIES:
        return NoVision(f"the vision tower of {model_type} is not supported")
    family = FAMILIES[model_type]
    if family == "llava":
        tower_type = config.vision_config.model_type
        if tower_type not in _LLAVA_TOWERS:
            return NoVision(f"the vision tower {tower_type} is not supported")
        family = _LLAVA_TOWERS[tower_type]

    def optional(name: str) -> dict[str, Any]:
        file = folder / name
        return read_json(file) if file.is_file() else {}

    whole = optional("processor_config.json")
    processor = whole.get("image_processor") or optional("preprocessor_config.json")
    if not processor:
        return NoVision("its files include no preprocessor_config.json")
    processor = {key: value for key, value in processor.items() if value is not None}
    if option := _unsupported_option(family, processor):
        return NoVision(f"its image processor has {option}, which is not supported")
    template = optional("chat_template.json").get("chat_template") or whole.get("chat_template")
    return VisionFiles(family, config, processor, template)


def _unsupported_option(family: str, processor: dict[str, Any]) -> str | None:
    if processor.get("do_pan_and_scan"):
        return "do_pan_and_scan on"
    if family == "llava" and processor.get("do_pad"):
        return "do_pad on"
    if family != "idefics3" and not processor.get("do_resize", True):
        return "do_resize off"
    return None

"""Finds a GGUF model's `mmproj` file, and translates its keys into transformers' vision config."""

import json
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

from ..files import ModelError, first_line
from ..vision import FAMILIES, NoVision, VisionFiles
from .file import GgufFile, GgufSplit

Fields = dict[str, Any]

_BEST_TYPES = ("bf16", "f16", "f32")  # by a file's name; a quantised file comes last
# The prompt that LLaVA 1.5 was trained on. Its GGUF files have no chat template.
_VICUNA_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'system' %}{{ message.content ~ ' ' }}"
    "{% elif message.role == 'assistant' %}{{ 'ASSISTANT: ' ~ message.content ~ eos_token }}"
    "{% else %}{{ 'USER: ' ~ message.content ~ ' ' }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
# Goes before a template that was made for text, and writes each message's images into its text.
_IMAGES_AS_TEXT = (
    "{% set flat = namespace(messages=[], text='') %}{% for message in messages %}"
    "{% if message.content is string %}{% set flat.text = message.content %}{% else %}"
    "{% set flat.text = '' %}{% for part in message.content %}"
    "{% set flat.text = flat.text ~ (PLACEHOLDER if part.type == 'image' else part.text) %}"
    "{% endfor %}{% endif %}"
    "{% set flat.messages = flat.messages + [dict(message, content=flat.text)] %}"
    "{% endfor %}{% set messages = flat.messages %}"
)


def best_first(names: Iterable[str]) -> list[str]:
    """Return those of the file names that are projectors, the one to prefer first."""

    def rank(name: str) -> tuple[list[bool], str]:
        return [kind not in name.lower() for kind in _BEST_TYPES], name

    return sorted((name for name in names if "mmproj" in name and name.endswith(".gguf")), key=rank)


def projector_beside(path: Path, model: GgufFile) -> GgufFile | None:
    """Return the projector in a model's folder, which may hold other models' projectors too.

    It is the file `mmproj-NAME`, for a model's file `NAME`, or else one with its `general.name`.
    """
    if (named := path.with_name(f"mmproj-{path.name}")).is_file():
        return GgufFile([GgufSplit.at(named)])
    for name in best_first(each.name for each in path.parent.glob("*mmproj*.gguf")):
        with suppress(ModelError):  # an unreadable file cannot be told to be this model's
            file = GgufFile([GgufSplit.at(path.with_name(name))])
            if file.architecture == "clip" and _name_of(file) == _name_of(model) != "":
                return file
    return None


def _name_of(file: GgufFile) -> str:
    return "".join(filter(str.isalnum, str(file.metadata.get("general.name", "")).lower()))


class _Projector:
    """A projector's keys under `clip.vision.`, its tensors' shapes, and its model's tokens."""

    def __init__(self, file: GgufFile, model: GgufFile, config: Any, tokenizer: Any) -> None:
        self.file = file
        self.model = model
        self.tokenizer = tokenizer
        self.text: Any = deepcopy(config)  # a family may add fields to it
        self.processor: Fields = {"image_mean": self["image_mean"], "image_std": self["image_std"]}
        self.chat_template: str | None = None  # in place of the model's

    def __getitem__(self, key: str) -> Any:
        return self.file.require(f"clip.vision.{key}")

    def get(self, key: str, default: Any) -> Any:
        return self.file.metadata.get(f"clip.vision.{key}", default)

    def token(self, text: str) -> int:
        if (token := self.tokenizer.backend_tokenizer.token_to_id(text)) is None:
            raise ValueError(f"the model has no token {text}")
        return token

    @property
    def mlp_size(self) -> int:
        """The width of a layer's MLP. Some files' keys misstate it, and some swap up and down."""
        shape = list(self.file.tensors["v.blk.0.ffn_up.weight"].shape)
        shape.remove(self["embedding_length"])
        return shape[0]

    def sizes(self) -> Fields:
        return {
            "hidden_size": self["embedding_length"],
            "intermediate_size": self.mlp_size,
            "num_hidden_layers": self["block_count"],
            "num_attention_heads": self["attention.head_count"],
            "patch_size": self["patch_size"],
        }

    def siglip(self) -> Fields:
        eps = self["attention.layer_norm_epsilon"]
        return self.sizes() | {"image_size": self["image_size"], "layer_norm_eps": eps}


def _idefics3(projector: _Projector) -> Fields:
    edge = projector["image_size"]
    projector.processor["size"] = {"longest_edge": projector.get("preproc_image_size", 4 * edge)}
    projector.processor["max_image_size"] = {"longest_edge": edge}
    return {
        "model_type": "idefics3",
        "vision_config": projector.siglip(),
        "scale_factor": projector["projector.scale_factor"],
        "image_token_id": projector.token("<image>"),
    }


def _gemma3(projector: _Projector) -> Fields:
    patches = projector["image_size"] // projector["patch_size"]
    return {
        "model_type": "gemma3",
        "vision_config": projector.siglip(),
        "mm_tokens_per_image": (patches // projector.get("projector.scale_factor", 4)) ** 2,
        "boi_token_index": projector.token("<start_of_image>"),
        "eoi_token_index": projector.token("<end_of_image>"),
        # A GGUF vocabulary may lack Gemma's image token. Any control token can hold its place.
        "image_token_index": projector.token("<pad>"),
    }


def _gemma4_tokens(projector: _Projector) -> Fields:
    """Return the image's tokens, and tell the decoder how to treat them."""
    # No key says so, but the sizes that have per-layer embeddings are the wholly causal ones.
    is_causal = bool(getattr(projector.text, "hidden_size_per_layer_input", 0))
    projector.text.use_bidirectional_attention = None if is_causal else "vision"
    projector.text.pad_token_id = projector.token("<pad>")
    return {
        "boi_token_id": projector.token("<|image>"),
        "eoi_token_id": projector.token("<image|>"),
        "image_token_id": projector.token("<|image|>"),
    }


def _gemma4_unified(projector: _Projector) -> Fields:
    tensors = projector.file.tensors
    width, values = tensors["v.patch_embd.weight"].shape
    vision = {
        "patch_size": math.isqrt(values // 3),
        "pooling_kernel_size": 1,
        "mm_embed_dim": width,
        "output_proj_dims": width,
        "mm_posemb_size": tensors["v.position_embd.weight"].shape[1],
    }
    return _gemma4_tokens(projector) | {"model_type": "gemma4_unified", "vision_config": vision}


def _gemma4(projector: _Projector) -> Fields:
    tensors = projector.file.tensors
    heads = projector["attention.head_count"]
    head_size = tensors["v.blk.0.attn_q.weight"].shape[0] // heads
    return _gemma4_tokens(projector) | {
        "model_type": "gemma4",
        "vision_config": projector.sizes()
        | {
            "head_dim": head_size,
            "num_key_value_heads": tensors["v.blk.0.attn_k.weight"].shape[0] // head_size,
            "position_embedding_size": tensors["v.position_embd.weight"].shape[1],
            "use_clipped_linears": "v.blk.0.attn_q.input_min" in tensors,
            "standardize": "v.std_bias" in tensors,
        },
    }


def _llava(projector: _Projector) -> Fields:
    """The converter keeps the tower's layers only up to the last whose features are used."""
    is_clip = "v.class_embd" in projector.file.tensors
    edge = projector["image_size"]
    square = {"height": edge, "width": edge}
    projector.processor |= {"size": {"shortest_edge": edge} if is_clip else square}
    projector.processor |= {"crop_size": square, "do_center_crop": is_clip}
    # LLaVA's original vocabulary has no image token. Any control token can hold its place.
    tokenizer = projector.tokenizer
    added = tokenizer.get_added_vocab()
    placeholder = "<image>" if "<image>" in added else tokenizer.unk_token or tokenizer.pad_token
    if placeholder not in added or placeholder in (tokenizer.bos_token, tokenizer.eos_token):
        raise ValueError("the model has no token <image>, and no spare control token in its place")
    prelude = _IMAGES_AS_TEXT.replace("PLACEHOLDER", json.dumps(f"{placeholder}\n"))
    projector.chat_template = prelude + (tokenizer.chat_template or _VICUNA_TEMPLATE)
    activation = "quick_gelu" if is_clip else "gelu_pytorch_tanh"
    return {
        "model_type": "llava",
        "vision_config": projector.siglip()
        | {
            "model_type": "clip_vision_model" if is_clip else "siglip_vision_model",
            "hidden_act": "gelu" if projector.file.metadata.get("clip.use_gelu") else activation,
        },
        "vision_feature_layer": list(projector.get("feature_layer", [-1])),
        "vision_feature_select_strategy": "default" if is_clip else "full",
        "image_token_index": projector.token(placeholder),
    }


def _pixtral(projector: _Projector) -> Fields:
    tensors = projector.file.tensors
    projector.processor["size"] = {"longest_edge": projector["image_size"]}
    fields = {
        "model_type": "llava",
        "vision_config": projector.sizes()
        | {
            "model_type": "pixtral",
            "image_size": projector["image_size"],
            "hidden_act": "silu" if projector.file.metadata.get("clip.use_silu") else "gelu",
        },
        "vision_feature_layer": -1,
        "multimodal_projector_bias": "mm.1.bias" in tensors,
        "image_token_index": projector.token("[IMG]"),
    }
    if "mm.patch_merger.weight" in tensors:
        fields |= {"model_type": "mistral3", "spatial_merge_size": projector["spatial_merge_size"]}
    return fields


def _qwen(projector: _Projector, model_type: str, pixels: tuple[int, int], **vision: Any) -> Fields:
    """Return the fields that all Qwens share. `pixels` are the bounds of the published models."""
    model = projector.model
    sections = model.require(f"{model.architecture}.rope.dimension_sections")
    projector.text.rope_parameters["mrope_section"] = list(sections[:3])
    projector.processor["min_pixels"] = projector.get("image_min_pixels", pixels[0])
    projector.processor["max_pixels"] = projector.get("image_max_pixels", pixels[1])
    shared = {
        "depth": projector["block_count"],
        "num_heads": projector["attention.head_count"],
        "patch_size": projector["patch_size"],
        "spatial_merge_size": projector.get("spatial_merge_size", 2),
        "hidden_size": projector["embedding_length"],
        "intermediate_size": projector.mlp_size,
        "out_hidden_size": projector.text.hidden_size,
    }
    return {
        "model_type": model_type,
        "vision_config": shared | vision,
        "image_token_id": projector.token("<|image_pad|>"),
    }


def _qwen2(projector: _Projector) -> Fields:
    width = projector["embedding_length"]
    sizes = {"embed_dim": width, "mlp_ratio": projector.mlp_size // width}
    output = projector.text.hidden_size
    return _qwen(projector, "qwen2_vl", (3136, 12_845_056), hidden_size=output, **sizes)


def _qwen2_5(projector: _Projector) -> Fields:
    period = projector["n_wa_pattern"]
    return _qwen(
        projector,
        "qwen2_5_vl",
        (3136, 12_845_056),
        fullatt_block_indexes=list(range(period - 1, projector["block_count"], period)),
        window_size=projector.get("window_size", 112),
    )


def _qwen3(projector: _Projector) -> Fields:
    """Qwen3.5's tower is Qwen3-VL's without deepstack."""
    is_deepstack = projector.get("is_deepstack_layers", ())
    return _qwen(
        projector,
        "qwen3_vl",
        (65_536, 16_777_216),
        deepstack_visual_indexes=[index for index, flag in enumerate(is_deepstack) if flag],
        num_position_embeddings=projector.file.tensors["v.position_embd.weight"].shape[0],
    )


_TYPES: dict[str, Callable[[_Projector], Fields]] = {
    "gemma3": _gemma3,
    "gemma4uv": _gemma4_unified,
    "gemma4v": _gemma4,
    "idefics3": _idefics3,
    "mlp": _llava,
    "pixtral": _pixtral,
    "qwen2vl_merger": _qwen2,
    "qwen2.5vl_merger": _qwen2_5,
    "qwen3vl_merger": _qwen3,
}


def _projector_type(file: GgufFile) -> str | None:
    """Return the projector's type, with the variants of LLaVA's `mlp` told apart."""
    metadata = file.metadata
    oldest = "mlp" if metadata.get("clip.has_llava_projector") else None  # before there was a key
    kind = metadata.get("clip.vision.projector_type", metadata.get("clip.projector_type", oldest))
    if kind == "mlp" and "mm.3.weight" in file.tensors:
        return "mlp_norm"
    has_grid = (
        "model.image_newline" in file.tensors or "clip.vision.image_grid_pinpoints" in metadata
    )
    return "mlp with LLaVA 1.6's tiles" if kind == "mlp" and has_grid else kind


def read_projector(
    file: GgufFile, model: GgufFile, text_config: Any, tokenizer: Any
) -> VisionFiles | NoVision:
    """Describe a model's images. Raises `ModelError` for a projector of some other model."""
    from transformers import AutoConfig

    kind = _projector_type(file)
    if kind not in _TYPES:
        return NoVision(f"its mmproj file has the projector type {kind!r}, which is not supported")
    try:
        projector = _Projector(file, model, text_config, tokenizer)
        # LLaVA's key has the width of CLIP's own projection, which is not used.
        width = (
            file.tensors["mm.2.weight"].shape[0] if kind == "mlp" else projector["projection_dim"]
        )
        if width != projector.text.hidden_size:
            raise ValueError(f"its features have {width} values, not {projector.text.hidden_size}")
        config: Any = AutoConfig.for_model(**_TYPES[kind](projector))
    except ModelError:
        raise
    except Exception as error:  # transformers' validators raise several kinds
        raise ModelError(f"{file.name} does not fit {model.name}: {first_line(error)}") from error
    config.text_config = projector.text
    family = "pixtral" if kind == "pixtral" else FAMILIES[config.model_type]
    return VisionFiles(family, config, projector.processor, projector.chat_template)

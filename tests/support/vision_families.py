"""A tiny random model of each vision family in the hub's layout, and transformers as its oracle."""

import json
import sys
from functools import cache
from hashlib import sha256
from importlib import import_module
from unittest.mock import patch

import pytest
import torch
import transformers

from prefixserve.configs.images import ImageSettings
from prefixserve.router.frontend.images.files import ImageFile
from prefixserve.router.frontend.images.vision import Vision
from prefixserve.workers.models.checkpoint import Checkpoint
from support.checkpoints import random_model, tiny_tokenizer
from support.engines import make_request, run
from support.gguf_files import quick_engine
from support.images import encoded

_TEXT = {
    "vocab_size": 384,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_SIZES = {"hidden_size": 32, "intermediate_size": 48, "patch_size": 4}
_TOWER = _SIZES | {"num_hidden_layers": 2, "num_attention_heads": 2}
_QWEN_TOWER = _SIZES | {"depth": 2, "num_heads": 2, "out_hidden_size": 64}
_QWEN3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 25}
_DEEPSTACK_TOWER = _QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
_GEMMA4_TEXT = _SLIDING | {"global_head_dim": 32, "vocab_size_per_layer_input": 384}
_GEMMA4_TOWER = _TOWER | {"head_dim": 16, "num_key_value_heads": 2, "position_embedding_size": 256}


def _rope(*sections, **more):
    fields = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(sections)}
    return {"rope_parameters": fields | more}


def _qwen(model_type, processor, text, vision):
    return {
        "config": {"model_type": model_type, "text_config": text, "vision_config": vision},
        "tokens": {
            "image_token": "<|image_pad|>",
            "video_token": "<|video_pad|>",
            "vision_start_token": "<|vision_start|>",
            "vision_end_token": "<|vision_end|>",
        },
        "placeholder": "<|vision_start|><|image_pad|><|vision_end|>",
        "processor": (processor, {}),
        "pixels": ("qwen2_vl.Qwen2VL", {"patch_size": 4, "min_pixels": 256, "max_pixels": 2560}),
    }


def _gemma4(text, vision):
    return {
        "config": {
            "model_type": "gemma4",
            "text_config": _GEMMA4_TEXT | text,
            "vision_config": _GEMMA4_TOWER | vision,
        },
        "tokens": {
            "image_token": "<|image|>",
            "boi_token": "<|image>",
            "eoi_token": "<image|>",
            "audio_token": "<|audio|>",
            "boa_token": "<|audio>",
            "eoa_token": "<audio|>",
        },
        "placeholder": "<|image|>",
        "processor": ("gemma4.Gemma4", {"feature_extractor": None, "video_processor": None}),
        "pixels": ("gemma4.Gemma4", {"patch_size": 4, "max_soft_tokens": 70}),
    }


def _pixtral(model_type, merge, **fields):
    vision = _TOWER | {"model_type": "pixtral", "image_size": 48, "head_dim": 16}
    text = {"model_type": "mistral", "sliding_window": None}
    return {
        "config": {"model_type": model_type, "text_config": text, "vision_config": vision} | fields,
        "tokens": {"image_token": "[IMG]", "break_token": "[IMG_BREAK]", "end_token": "[IMG_END]"},
        "placeholder": "[IMG]",
        "processor": ("pixtral.Pixtral", {"patch_size": 4, "spatial_merge_size": merge}),
        "pixels": ("pixtral.Pixtral", {"patch_size": 4, "size": {"longest_edge": 24 * merge}}),
    }


def _llava(tower, pixels, class_tokens, **fields):
    vision = _TOWER | {"model_type": f"{tower}_vision_model", "image_size": 16}
    text = {"model_type": "llama"}
    strategy = {"vision_feature_select_strategy": "default" if class_tokens else "full"}
    counts = {"patch_size": 4, "num_additional_image_tokens": class_tokens}
    config = {"model_type": "llava", "text_config": text, "vision_config": vision}
    return {
        "config": config | strategy | fields,
        "tokens": {"image_token": "<image>"},
        "placeholder": "<image>\n",
        "processor": ("llava.Llava", counts | strategy),
        "pixels": pixels,
    }


_SQUARE = {"height": 16, "width": 16}
_QWEN3_5_TEXT = _HYBRID | _rope(3, 3, 2, partial_rotary_factor=0.5)
FAMILIES = {
    "qwen2_vl": _qwen(
        "qwen2_vl",
        "qwen2_vl.Qwen2VL",
        _rope(4, 6, 6),
        {"depth": 2, "num_heads": 2, "embed_dim": 32, "hidden_size": 64, "patch_size": 4},
    ),
    "qwen2_5_vl": _qwen(
        "qwen2_5_vl",
        "qwen2_5_vl.Qwen2_5_VL",
        _rope(4, 6, 6),
        _QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]},
    ),
    "qwen3_vl": _qwen(
        "qwen3_vl", "qwen3_vl.Qwen3VL", _rope(8, 4, 4) | {"num_hidden_layers": 3}, _DEEPSTACK_TOWER
    ),
    "qwen3_vl_moe": _qwen(
        "qwen3_vl_moe", "qwen3_vl.Qwen3VL", _rope(8, 4, 4) | _EXPERTS, _DEEPSTACK_TOWER
    ),
    "qwen3_5": _qwen("qwen3_5", "qwen3_vl.Qwen3VL", _QWEN3_5_TEXT, _QWEN3_TOWER),
    "qwen3_5_moe": _qwen(
        "qwen3_5_moe",
        "qwen3_vl.Qwen3VL",
        _QWEN3_5_TEXT | _EXPERTS | {"shared_expert_intermediate_size": 24},
        _QWEN3_TOWER,
    ),
    "gemma3": {
        "config": {
            "model_type": "gemma3",
            "text_config": _SLIDING | {"query_pre_attn_scalar": 32},
            "vision_config": _TOWER | {"image_size": 40, "vision_use_head": False},
            "mm_tokens_per_image": 25,
        },
        "tokens": {
            "image_token": "<image_soft_token>",
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
        },
        "placeholder": "<start_of_image>",
        "processor": ("gemma3.Gemma3", {"image_seq_length": 25}),
        "pixels": ("gemma3.Gemma3", {"size": {"height": 40, "width": 40}}),
    },
    "gemma4": _gemma4(
        {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0},
        {"standardize": True},
    ),
    "gemma4_small": _gemma4({"hidden_size_per_layer_input": 8}, {"use_clipped_linears": True}),
    "gemma4_unified": _gemma4({}, {})
    | {
        "config": {
            "model_type": "gemma4_unified",
            "text_config": _SLIDING
            | {"global_head_dim": 32, "use_bidirectional_attention": "vision"},
            "vision_config": {"patch_size": 4, "mm_embed_dim": 32, "output_proj_dims": 32},
        }
    },
    "mistral3": _pixtral("mistral3", 2, spatial_merge_size=2),
    "pixtral": _pixtral("llava", 1, vision_feature_layer=-1, vision_feature_select_strategy="full"),
    "llava": _llava(
        "clip", ("clip.CLIP", {"size": {"shortest_edge": 16}, "crop_size": _SQUARE}), 1
    ),
    "llava_siglip": _llava(
        "siglip", ("siglip.Siglip", {"size": _SQUARE}), 0, vision_feature_layer=[-1, 1]
    ),
}
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ PLACEHOLDER if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}<|im_start|>assistant{{ '\n' }}"
)


def _class(name, module, suffix):
    package, prefix = name.split(".")
    return getattr(
        import_module(f"transformers.models.{package}.{module}_{package}"), prefix + suffix
    )


class VisionFamily:
    """One family's model and processor in transformers, which `save` writes as a checkpoint."""

    def __init__(self, name):
        family = FAMILIES[name]
        self.placeholder = family["placeholder"]
        self.template = _TEMPLATE.replace("PLACEHOLDER", json.dumps(self.placeholder))
        self.tokenizer = tokenizer = tiny_tokenizer()
        tokenizer.chat_template = None
        tokenizer.add_tokens([*family["tokens"].values(), "<pad>"], special_tokens=True)
        tokenizer._set_model_specific_special_tokens(family["tokens"])
        ids = {f"{role}_id": getattr(tokenizer, f"{role}_id") for role in family["tokens"]}
        fields = family["config"] | {"text_config": _TEXT | family["config"]["text_config"]}
        config = transformers.AutoConfig.for_model(**json.loads(json.dumps(fields)), **ids)
        self.model = _randomised(config)
        class_name, options = family["pixels"]
        self.pixels = _class(class_name, "image_processing_pil", "ImageProcessorPil")(**options)
        class_name, options = family["processor"]
        # Pixtral's processor imports a function from its torchvision twin, and video processors
        # need torchvision too. So the first gets the Pillow module, and the others none.
        twin = "transformers.models.pixtral.image_processing_{}pixtral"
        if name in ("mistral3", "pixtral"):
            sys.modules[twin.format("")] = import_module(twin.format("pil_"))
        with patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"):
            self.processor = _class(class_name, "processing", "Processor")(
                image_processor=self.pixels, tokenizer=tokenizer, **options
            )

    def save(self, folder):
        for part in (self.model, self.tokenizer, self.pixels):
            part.save_pretrained(folder)
        (folder / "chat_template.json").write_text(json.dumps({"chat_template": self.template}))
        return str(folder)

    def text(self, *items):
        """The prompt for one turn of texts and pictures."""
        content = "".join(item if isinstance(item, str) else self.placeholder for item in items)
        return f"<|im_start|>user\n{content}<|im_end|>\n<|im_start|>assistant\n"

    def inputs(self, *items):
        images = [item for item in items if not isinstance(item, str)]
        return self.processor(text=[self.text(*items)], images=[images], return_tensors="pt")

    def logprobs(self, inputs, answer):
        """The log-probabilities of an answer's tokens, from one pass over the prompt and answer."""
        inputs, tokens = dict(inputs), torch.tensor([answer])
        added = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        added |= dict.fromkeys(("mm_token_type_ids", "token_type_ids"), torch.zeros_like(tokens))
        for key in added.keys() & inputs.keys():
            inputs[key] = torch.cat([inputs[key], added[key]], 1)
        if self.model.config.model_type == "gemma4_unified":
            inputs |= _unified_inputs(self.model, inputs)
        with torch.no_grad():
            logits = self.model(**inputs, use_cache=False).logits[0, -len(answer) - 1 : -1]
        return logits.log_softmax(-1).gather(1, tokens.T)[:, 0].tolist()


vision_family = cache(VisionFamily)


class ServedFamily:
    """A family's checkpoint, with a router's side of it that makes requests."""

    def __init__(self, name, folder):
        self.oracle = vision_family(name)
        self.model = self.oracle.save(folder)
        self.checkpoint = Checkpoint.open(self.model)
        self.vision = Vision.of(self.checkpoint, ImageSettings())

    def engine(self, **settings):
        defaults = {"max_step_tokens": 256, "speculation": {"drafter": "none"}}
        return quick_engine(self.model, **defaults | settings)

    def prompt(self, *items):
        pictures = [(encoded(item), item.size) for item in items if not isinstance(item, str)]
        files = [ImageFile(data, sha256(data).digest(), *size, False) for data, size in pictures]
        return self.vision.prompt(self.oracle.text(*items), files, self.checkpoint.tokenizer.encode)

    def request(self, *items, max_tokens=6, **fields):
        prompt, media = self.prompt(*items)
        return make_request(prompt, max_tokens, media=media, logprobs=0, **fields)

    def assert_matches(self, engine, items, max_tokens=3):
        request, inputs = self.request(*items, max_tokens=max_tokens), self.oracle.inputs(*items)
        assert request.prompt == inputs["input_ids"][0].tolist()
        [output] = run(engine, request)
        assert output.error is None
        [delta] = output.deltas
        expected = self.oracle.logprobs(inputs, delta.token_ids)
        assert [each.logprob for each in delta.logprobs] == pytest.approx(expected, abs=1e-3)


def _unified_inputs(model, inputs):
    """Gemma 4 12B's processor needs torchvision, so this joins the other Gemma 4s' patches 3 x 3.

    The masks are those that `generate` makes, which leave the full-attention layers causal.
    """
    patches, positions = inputs["pixel_values"], inputs["image_position_ids"]
    edge = model.config.vision_config.patch_size
    squares = torch.zeros(len(patches), patches.shape[1] // 9, 3, edge, 3, edge, 3)
    cells = torch.full((*squares.shape[:2], 2), -1)
    for image, places in enumerate(positions):
        columns = (int(places[:, 0].max()) + 1) // 3
        for pixels, (x, y) in zip(patches[image], places.tolist(), strict=True):
            if x >= 0:
                cell = y // 3 * columns + x // 3
                squares[image, cell, y % 3, :, x % 3] = pixels.view(edge, edge, 3)
                cells[image, cell] = torch.tensor([x // 3, y // 3])
    embeddings = model.get_input_embeddings()(inputs["input_ids"])
    masks = model.create_masks_for_generate(
        model.config, embeddings, inputs["attention_mask"], None, None, inputs["mm_token_type_ids"]
    )
    return {
        "pixel_values": squares.flatten(2),
        "image_position_ids": cells,
        "attention_mask": masks,
    }


def _randomised(config):
    """The tower's weights are large enough that its attention and its positions matter."""
    model = random_model(config, auto=transformers.AutoModelForImageTextToText).eval()
    noise = torch.Generator().manual_seed(1)
    for name, tensor in model.state_dict().items():
        if name.endswith(("_min", "_max")):  # Gemma 4's bounds on activations
            tensor.fill_(2.0 if name.endswith("_max") else -2.0)
        elif "language_model" not in name and "lm_head" not in name:
            tensor += 0.1 * torch.randn(tensor.shape, generator=noise)
    return model

"""A tiny random Idefics3, pictures for it, and transformers as the oracle."""

import base64
from io import BytesIO

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from support.checkpoints import tiny_tokenizer

REAL_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TILE_TOKENS = 16
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}"
    "{{ ':' if m.content[0].type == 'image' else ': ' }}"
    "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)


def save_tiny_vision_model(folder):
    """An image becomes up to 2 x 2 tiles of 32 pixels, and one more for the whole."""
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = None  # as in many checkpoints, only the processor has it
    grid = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer.add_tokens(["<global-img>", *grid], special_tokens=True)
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    processor = transformers.Idefics3Processor(
        Idefics3ImageProcessorPil(**sizes), tokenizer, TILE_TOKENS, CHAT_TEMPLATE
    )
    shared = {"num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 96}
    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    text = {"model_type": "llama", "vocab_size": len(tokenizer), "hidden_size": 64, **ids}
    config = transformers.Idefics3Config(
        vision_config={"hidden_size": 48, "image_size": 32, "patch_size": 4, **shared},
        text_config=text | shared,
        image_token_id=processor.image_token_id,
        scale_factor=2,
        pad_token_id=0,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = transformers.Idefics3ForConditionalGeneration(config)
        for parameter in model.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def noise(seed=0, size=(50, 40), channels=3):
    values = np.random.default_rng(seed).integers(0, 256, (*size[::-1], channels), np.uint8)
    return Image.fromarray(values[..., 0] if channels == 1 else values)


def shapes(size=(640, 480), colour="red"):
    """A disc of that colour beside a blue square, on white."""
    image = Image.new("RGB", size, "white")
    width, height = size
    ImageDraw.Draw(image).circle((width * 0.28, height / 2), width * 0.17, colour)
    ImageDraw.Draw(image).regular_polygon((width * 0.72, height / 2, width * 0.2), 4, fill="blue")
    return image


def encoded(image, format="PNG", **options):
    file = BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def image_part(source, **options):
    """OpenAI's content part, for a picture, a file's bytes or a URL."""
    if isinstance(source, Image.Image):
        source = encoded(source)
    if isinstance(source, bytes):
        source = f"data:image/png;base64,{base64.b64encode(source).decode()}"
    return {"type": "image_url", "image_url": {"url": source, **options}}


def turn(*items, role="user", **options):
    """A message of texts and pictures, as a client sends it."""
    parts = [
        {"type": "text", "text": item} if isinstance(item, str) else image_part(item, **options)
        for item in items
    ]
    return {"role": role, "content": parts}


class Oracle:
    def __init__(self, model):
        self.processor = transformers.AutoProcessor.from_pretrained(model)
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(
            model, dtype=torch.float32
        )

    def inputs(self, messages, images, **options):
        """`images` are the pictures that the messages' image parts should decode to."""
        neutral = [
            message | {"content": [_neutral(part) for part in message["content"]]}
            for message in messages
        ]
        text = self.processor.apply_chat_template(neutral, add_generation_prompt=True)
        if not images:  # the processor would refuse an image token in the text
            return self.processor.tokenizer(text, return_tensors="pt")
        return self.processor(text=text, images=images, return_tensors="pt", **options)

    def greedy(self, inputs, count):
        """The tokens, and their log-probabilities."""
        result = self.model.generate(
            **inputs,
            do_sample=False,
            max_new_tokens=count,
            output_logits=True,
            return_dict_in_generate=True,
        )
        best = torch.cat(result.logits).log_softmax(-1).max(-1)
        return best.indices.tolist(), best.values.tolist()


def _neutral(part):
    return {"type": "image"} if part["type"] == "image_url" else part

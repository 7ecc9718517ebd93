"""A GGUF file of each family, with seeded weights and the tiny tokenizer.

`gguf_samples.jsonl` has the keys and the shapes that llama.cpp's converter gave each tiny model,
and the logprobs that llama.cpp computed from the file made here.
`bench/conformance/gguf_samples.py` writes it.
"""

import json
from functools import cache
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType, TokenType

from support.checkpoints import CHAT_TEMPLATE, tiny_tokenizer
from support.gguf_files import PROMPT, GgufContent

RECORDS = Path(__file__).with_suffix(".jsonl")
SAMPLE_PROMPT = PROMPT[:27]  # within Phi-3's window, which llama.cpp ignores


@cache
def records():
    return {each["family"]: each for each in map(json.loads, RECORDS.read_text().splitlines())}


@cache
def tokenizer_keys():
    model = json.loads(tiny_tokenizer().backend_tokenizer.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    own = {"model": "gpt2", "pre": "gpt-2", "bos_token_id": 1, "eos_token_id": 2, "tokens": tokens}
    own["token_type"] = [int(TokenType.CONTROL)] * 3 + [int(TokenType.NORMAL)] * (len(tokens) - 3)
    own["merges"] = [" ".join(pair) for pair in model["merges"]]
    keys = {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    return keys | {"tokenizer.chat_template": CHAT_TEMPLATE}


def sample(family="mistral", record=None):
    """In float32. Mistral's is the plainest."""
    record, noise = record or records()[family], np.random.RandomState(0)
    tensors = {name: np.array(values) for name, values in record["values"].items()}
    for name, text in record["shapes"].items():
        values = noise.uniform(-1, 1, [*map(int, text.split("x"))])
        if name.endswith("ssm_a"):
            tensors[name] = -np.exp(values - 1)
        elif "norm" in name or "scale" in name:
            tensors[name] = 0.8 + 0.2 * values
        else:
            tensors[name] = values * (0.5 if values.ndim == 1 or "conv1d" in name else 0.1)
    architecture = record["architecture"]
    keys = {f"{architecture}.{key}": value for key, value in record["keys"].items()}
    return GgufContent(
        {"general.architecture": architecture} | keys | tokenizer_keys(),
        {name: (x.astype(np.float32), GGMLQuantizationType.F32) for name, x in tensors.items()},
    )

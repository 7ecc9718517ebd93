"""Write a model of random weights with SmolLM2's tokenizer.

`hybrid` is a Qwen3.5 of 0.55B: the layers of Qwen3.5-0.8B. `qwen3-8b` has two of Qwen3-8B's layers,
and a vocabulary of its size.
"""

import argparse
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
HYBRID = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "max_position_embeddings": 8192,
    "architectures": ["Qwen3_5ForCausalLM"],
}
QWEN3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 2,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "architectures": ["Qwen3ForCausalLM"],
}
MODELS = {"hybrid": ("qwen3_5_text", HYBRID), "qwen3-8b": ("qwen3", QWEN3_8B)}


def random_weight(name, shape):
    weight = torch.empty(shape)
    if name.endswith("A_log"):
        return weight.uniform_(0.01, 16).log()
    if name.endswith("dt_bias"):
        return weight.uniform_(-7, -2)  # steps of 0.001 to 0.1
    if name.endswith("linear_attn.norm.weight"):
        return weight.normal_(1, 0.02)
    return weight.normal_(std=0.3 if "conv1d" in name else 0.02)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    folder, (model_type, fields) = args.folder, MODELS[args.model]

    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    common = tokens | {"tie_word_embeddings": True, "dtype": "bfloat16"}
    config = transformers.AutoConfig.for_model(model_type, **common | fields)
    if args.model == "hybrid":
        config.rope_parameters |= {"rope_theta": 1e7, "mrope_section": [11, 11, 10]}
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    torch.manual_seed(0)
    weights = {n: random_weight(n, p.shape).bfloat16() for n, p in model.named_parameters()}
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    print(f"{sum(weight.numel() for weight in weights.values()):,} weights in {folder}")


if __name__ == "__main__":
    main()

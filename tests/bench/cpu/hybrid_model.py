"""Write a random-weight Qwen3.5 of 0.55B: the layers of Qwen3.5-0.8B, with SmolLM2's vocabulary."""

import argparse
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
FIELDS = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "architectures": ["Qwen3_5ForCausalLM"],
    "dtype": "bfloat16",
}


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
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder

    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    config = transformers.AutoConfig.for_model("qwen3_5_text", **FIELDS | tokens)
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

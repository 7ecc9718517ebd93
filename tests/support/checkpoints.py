"""Tiny random-weight checkpoints, built by transformers, with a byte-level tokenizer."""

import json
import shutil

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCABULARY = 320
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
HYBRID = {  # fields for `save_tiny_model`
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_MERGES = [(a, b) for a in "Ġetao" for b in "thesnrailodc"][: VOCABULARY - 256 - len(_SPECIAL)]
_MERGES += [("Ġt", "h")]


def tiny_tokenizer():
    """Ids 0 to 2 are special, 2 being EOS; then every byte; then some pairs of letters."""
    pieces = _SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet()) + [a + b for a, b in _MERGES]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, _MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=CHAT_TEMPLATE,
    )


def tiny_config(model_type="llama", **fields):
    fields = {
        "vocab_size": VOCABULARY,
        "hidden_size": 96,
        "intermediate_size": 160,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "max_position_embeddings": 2048,
        "initializer_range": 0.1,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": 0,
    } | fields
    return transformers.AutoConfig.for_model(model_type, **fields)


def random_model(config, seed=0, auto=transformers.AutoModelForCausalLM):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = auto.from_config(config)
        # Norm weights and biases start as constants, which would hide a mix-up among them.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def save_model(folder, model, **options):
    """Write a model and the tiny tokenizer to `folder`, and return the folder's name."""
    model.save_pretrained(folder, **options)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def save_tiny_model(folder, model_type="llama", seed=0, dtype=torch.float32, shard="1GB", **fields):
    model = random_model(tiny_config(model_type, **fields), seed)
    return save_model(folder, model.to(dtype), max_shard_size=shard)


def edited(model, folder, **changes):
    """A copy of a checkpoint, with some fields of its config.json changed."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return str(folder)

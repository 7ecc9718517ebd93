"""LoRA adapters with random weights, written by PEFT."""

from pathlib import Path

import peft
import torch
import transformers

from prefixserve.workers.common.adapter_files import AdapterFiles

NEW_TOKENS = ("<|turn|>", "<|end|>", "ahoy")


def save_adapter(folder, model, seed=0, spread=0.1, **options):
    """Write an adapter of `model` (a name or a module) to `folder`. `options` are LoraConfig's."""
    if isinstance(model, str):
        model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | options)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        adapted = peft.get_peft_model(model, config)
        for name, parameter in adapted.named_parameters():
            if "lora_B" in name or "lora_embedding_A" in name:  # PEFT starts these at zero
                parameter.data.normal_(std=spread)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapter_in(folder)


def adapter_in(folder):
    """What a request carries to use the adapter. Its engine needs `lora={"folder": ...}`."""
    return AdapterFiles.read(Path(folder)).adapter(Path(folder).name, Path(folder))


def peft_model(model, adapter=None):
    """The oracle: the base model in float32, under the adapter if there is one."""
    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return peft.PeftModel.from_pretrained(base, adapter.path).eval() if adapter else base


def save_with_new_tokens(folder, model):
    """Write a fine-tune that has `NEW_TOKENS`, a chat template that uses them, and its own EOS."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    turn, end, word = NEW_TOKENS
    tokenizer.add_tokens([turn, end], special_tokens=True)
    tokenizer.add_tokens([word])
    tokenizer.eos_token = end
    tokenizer.chat_template = (
        "{% for m in messages %}<|turn|>{{ m.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>{% endif %}"
    )
    tokenizer.save_pretrained(folder)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        base = peft_model(model)
        base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    return save_adapter(folder, base, modules_to_save=["embed_tokens", "lm_head"])


def peft_with_new_tokens(model, folder):
    """The oracle for such an adapter, loaded as PEFT's manual says, and its tokenizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    base = peft_model(model)
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    return peft.PeftModel.from_pretrained(base, folder).eval(), tokenizer

"""Qwen3-Embedding, Qwen3-Reranker and EmbeddingGemma: tiny, random, in their hub layouts."""

import json

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from .encoders import edit_json

QWEN_QUERY = "Instruct: Find passages\nQuery:"
GEMMA_PROMPTS = {"query": "task: search result | query: ", "document": "title: none | text: "}
_CHAT = "{% for m in messages if m.role == 'user' %}<|im_start|>{{ m.content }}{% endfor %}"
_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"]
# The last two span the edges of a reranker's texts.
_MERGES = [("y", "e"), ("ye", "s"), ("n", "o"), ("Ġ", "B"), ("?", "Ċ")]
_SIZES = {
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
}


def _pieces(special):
    pieces = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, _MERGES)]
    return {piece: index for index, piece in enumerate(pieces)}


def _qwen_tokenizer():
    tokenizer = transformers.Qwen2Tokenizer(
        vocab=_pieces(_SPECIAL), merges=_MERGES, eos_token="<|im_end|>", chat_template=_CHAT
    )
    tokenizer.add_tokens(_SPECIAL, special_tokens=True)
    return tokenizer


def _save(folder, kind, tokenizer, **config):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = kind(kind.config_class(vocab_size=len(tokenizer) + 3, **_SIZES | config))
        for vector in (p for p in model.parameters() if p.ndim == 1):
            vector.data.add_(torch.randn_like(vector), alpha=0.2)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _save_modules(folder, *modules):
    listed = [{"idx": 0, "name": "0", "path": "", "type": "Transformer"}]
    for index, (kind, config) in enumerate(modules, 1):
        listed.append({"idx": index, "name": str(index), "path": f"{index}_{kind}", "type": kind})
        if config:
            (folder / f"{index}_{kind}").mkdir()
            edit_json(folder / f"{index}_{kind}/config.json", **config)
    for entry in listed:
        entry["type"] = "sentence_transformers.models." + entry["type"]
    (folder / "modules.json").write_text(json.dumps(listed))


def _pooling(flag):
    flags = {"pooling_mode_mean_tokens": False, f"pooling_mode_{flag}": True}
    return "Pooling", {"word_embedding_dimension": 96, "include_prompt": True} | flags


def save_qwen3_embedding(folder, **config):
    """As the 8B: no `model.` prefix, and untied with no `lm_head`."""
    tokenizer = _qwen_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "$A <|endoftext|>", "$A $B <|endoftext|>", special_tokens=[("<|endoftext|>", 0)]
    )
    _save(folder, transformers.Qwen3Model, tokenizer, num_hidden_layers=2, **config)
    edit_json(folder / "config.json", architectures=["Qwen3ForCausalLM"])
    _save_modules(folder, _pooling("lasttoken"), ("Normalize", None))
    prompts = {"query": QWEN_QUERY, "document": ""}
    edit_json(
        folder / "config_sentence_transformers.json", prompts=prompts, default_prompt_name=None
    )
    return folder


def save_qwen3_reranker(folder, tied=True):
    kind, tokenizer = transformers.Qwen3ForCausalLM, _qwen_tokenizer()
    _save(folder, kind, tokenizer, num_hidden_layers=2, tie_word_embeddings=tied)
    return folder


def save_embedding_gemma(folder):
    backend = Tokenizer(models.BPE(_pieces(["<pad>", "<eos>", "<bos>"]), _MERGES))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.post_processor = processors.TemplateProcessing(
        "<bos> $A <eos>", "<bos> $A <eos> <bos> $B <eos>", [("<bos>", 2), ("<eos>", 1)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>")
    config = {
        "num_hidden_layers": 2,
        "num_key_value_heads": 1,
        "layer_types": ["sliding_attention", "full_attention"],
        "query_pre_attn_scalar": 17,
        "use_bidirectional_attention": True,
    }
    _save(folder, transformers.Gemma3TextModel, tokenizer, **config)
    edit_json(folder / "config.json", sliding_window=14)
    shapes, identity = [(96, 130), (130, 96)], "torch.nn.modules.linear.Identity"
    dense = [
        {"in_features": i, "out_features": o, "bias": False, "activation_function": identity}
        for i, o in shapes
    ]
    modules = [_pooling("mean_tokens"), *(("Dense", each) for each in dense), ("Normalize", None)]
    _save_modules(folder, *modules)
    for index, shape in enumerate(shapes, 2):
        weight = torch.randn(shape[::-1], generator=torch.Generator().manual_seed(index))
        save_file({"linear.weight": weight}, folder / f"{index}_Dense/model.safetensors")
    edit_json(folder / "sentence_bert_config.json", max_seq_length=200, do_lower_case=False)
    edit_json(folder / "config_sentence_transformers.json", prompts=GEMMA_PROMPTS)
    return folder

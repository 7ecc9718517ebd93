"""Encoder checkpoints for tests, and a worker to run them."""

import asyncio
import json
from pathlib import Path
from string import ascii_letters

import torch
import transformers
from tokenizers import pre_tokenizers

from prefixserve.configs.encoder import EncoderSettings
from prefixserve.workers.embedding.worker import EncoderWorker

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
POSITIONS = 66
_ROBERTA_SPECIAL = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]


def _numbered(pieces):
    return {piece: index for index, piece in enumerate(pieces)}


def _tokenizer(model_type):
    """The family's own class, with a token for each letter."""
    if model_type in ("bert", "distilbert", "modernbert"):
        special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
        pieces = special + [start + c for start in ("", "##") for c in ascii_letters]
        return transformers.BertTokenizer(vocab=_numbered(pieces), do_lower_case=False)
    if model_type == "mpnet":
        pieces = [*_ROBERTA_SPECIAL, "[UNK]", *(s + c for s in ("", "##") for c in ascii_letters)]
        return transformers.MPNetTokenizer(vocab=_numbered(pieces), do_lower_case=False)
    if model_type == "roberta":
        pieces = _ROBERTA_SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
        return transformers.RobertaTokenizer(vocab=_numbered(pieces), merges=[])
    pieces = [*_ROBERTA_SPECIAL, "▁", *ascii_letters]
    return transformers.XLMRobertaTokenizer(vocab=[(piece, -1.0) for piece in pieces])


def save_tiny_encoder(folder, model_type="bert", reranks=False, head=None, **config):
    """Write a two-layer encoder with random weights, and return the folder's name.

    `head` is the end of an auto class's name, such as `ForTokenClassification`.
    """
    tokenizer = config.pop("tokenizer", None) or _tokenizer(model_type)
    config = {
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "max_position_embeddings": POSITIONS,
        "type_vocab_size": 2 if model_type == "bert" else 1,
        "initializer_range": 0.1,
        "pad_token_id": tokenizer.pad_token_id,
        "num_labels": 1,
    } | config
    head = head or ("ForSequenceClassification" if reranks else "")
    kind = getattr(transformers, f"AutoModel{head}")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = kind.from_config(transformers.AutoConfig.for_model(model_type, **config))
        for vector in (p for p in model.parameters() if p.ndim == 1):
            vector.data.add_(torch.randn_like(vector), alpha=0.1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def edit_json(path, **changes):
    path = Path(path)
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(content | changes))


def start_worker(model, **settings):
    return EncoderWorker(
        EncoderSettings(model=str(model), **{"device": "cpu", "threads": 1} | settings)
    )


def encode(worker, request):
    return asyncio.run(worker.encode(request))

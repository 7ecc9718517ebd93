"""Checkpoints whose tokenizer is not, or not only, a tokenizer.json."""

import json
import shutil
from base64 import b64encode

import pytest
from transformers.integrations.mistral import tokenizer as mistral_integration
from transformers.models.auto import tokenization_auto

from prefixserve.workers.models.checkpoint import Checkpoint, ModelError
from support.checkpoints import CHAT_TEMPLATE, edited

# Kimi's rule parts Han characters from other letters, and words where their case changes. The
# usual rule does neither, and would give the last two of these.
WORDS = [b"ab", b"Cd", "中".encode()[:2], "中".encode(), b"abCd", "ab中".encode()]
PIECES = [bytes([byte]) for byte in range(256)] + WORDS


@pytest.fixture
def folder(tiny_model, tmp_path):
    """With no tokenizer."""
    edited(tiny_model, tmp_path, model_type="mistral")
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (tmp_path / name).unlink()
    return tmp_path


def save_tiktoken(folder, tokenizer_class="TikTokenTokenizer"):
    lines = [b"%s %d\n" % (b64encode(piece), rank) for rank, piece in enumerate(PIECES)]
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    first = len(PIECES)
    added = {
        first: {"content": "[BOS]", "special": True},
        first + 1: {"content": "[EOS]", "special": True},
        first + 5: {"content": "<think>", "special": False},
    }
    config = {"tokenizer_class": tokenizer_class, "added_tokens_decoder": added}
    config |= {"auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}}
    config |= {"bos_token": "[BOS]", "eos_token": "[EOS]", "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def save_tekken(folder):
    specials = ["<unk>", "<s>", "</s>", "[INST]", "<pad>"]
    sizes = {"default_vocab_size": len(PIECES) + 8, "default_num_special_tokens": 8}
    content = {
        "config": {"pattern": r"\p{L}+|\s+|.", "version": "v13"} | sizes,
        "vocab": [{"token_bytes": b64encode(piece).decode()} for piece in PIECES],
        "special_tokens": [{"rank": n, "token_str": text} for n, text in enumerate(specials)],
    }
    (folder / "tekken.json").write_text(json.dumps(content))


def test_kimis_tiktoken_file_is_split_by_kimis_rule(folder):
    save_tiktoken(folder)
    tokenizer, first = Checkpoint.open(str(folder)).tokenizer, len(PIECES)
    assert tokenizer.encode("abCd") == [PIECES.index(b"ab"), PIECES.index(b"Cd")]
    assert tokenizer.encode("ab中") == [PIECES.index(b"ab"), PIECES.index("中".encode())]
    assert tokenizer.encode("<think>[EOS]") == [first + 5, first + 1]
    assert tokenizer.decode([first + 5, first + 1], skip_special_tokens=True) == "<think>"
    assert (tokenizer.eos_token_id, tokenizer.chat_template) == (first + 1, CHAT_TEMPLATE)


def test_a_tiktoken_file_with_an_unknown_rule_is_refused(folder):
    save_tiktoken(folder, "OtherTokenizer")
    with pytest.raises(ModelError, match=r"tiktoken\.model with the tokenizer_class 'Other"):
        _ = Checkpoint.open(str(folder)).tokenizer


def test_a_tekken_file_alone_gives_a_tokenizer_with_start_and_end_tokens(folder):
    save_tekken(folder)
    tokenizer = Checkpoint.open(str(folder)).tokenizer
    assert tokenizer.backend_tokenizer.encode("[INST]ab").ids == [1, 3, 8 + PIECES.index(b"ab")]
    assert (tokenizer.eos_token, tokenizer.eos_token_id) == ("</s>", 2)


def test_beside_a_tekken_file_tokenizer_json_is_used_even_with_mistral_common(
    folder, tiny_model, monkeypatch
):
    save_tekken(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(f"{tiny_model}/{name}", folder)
    # These are what installing the package changes in transformers' choice.
    monkeypatch.setattr(mistral_integration, "is_mistral_common_available", lambda: True)
    monkeypatch.setitem(
        tokenization_auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend"
    )
    expected = Checkpoint.open(tiny_model).tokenizer.get_vocab()
    assert Checkpoint.open(str(folder)).tokenizer.get_vocab() == expected


@pytest.mark.parametrize("name", [None, "tokenizer.json", "tekken.json"])
def test_a_missing_or_damaged_tokenizer_is_named(name, folder):
    if name:
        (folder / name).write_text("{}")
    with pytest.raises(ModelError, match="unusable tokenizer" if name else "needs a tokenizer"):
        _ = Checkpoint.open(str(folder)).tokenizer

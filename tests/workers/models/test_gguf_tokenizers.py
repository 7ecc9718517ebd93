"""A GGUF file's tokenizer, template and defaults, against the originals in transformers."""

import json

import gguf
import pytest
from gguf import TokenType
from transformers import LlamaTokenizer, PreTrainedTokenizerFast

from prefixserve.workers.models.checkpoint import Checkpoint
from support.engines import REAL_MODEL
from support.gguf_files import GgufContent
from support.gguf_samples import tokenizer_keys

TEXT = "I'M sure they paid  1234567.89 ½!\n\n\tdef f(x):\r\n    Größe 你好 🦙<|im_end|>  end "


def opened(folder, keys):
    content = GgufContent({"general.architecture": "llama"} | keys, {})
    return Checkpoint.open(content.write(folder / "model.gguf"))


def prefixed(**keys):
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def test_a_byte_level_tokenizer_and_its_template_are_those_of_the_original(tmp_path):
    folder = Checkpoint.open(REAL_MODEL).folder
    # AutoTokenizer would put GPT-2's splitting rule in place of that of tokenizer.json.
    original = PreTrainedTokenizerFast.from_pretrained(folder)
    special = gguf.SpecialVocab(folder, load_merges=True)
    ids = range(len(original))
    kinds = dict.fromkeys(original.added_tokens_decoder, TokenType.CONTROL)
    keys = prefixed(
        model="gpt2",
        pre="smollm",
        tokens=original.convert_ids_to_tokens(ids),
        token_type=[int(kinds.get(id, TokenType.NORMAL)) for id in ids],
        merges=special.merges,
        eos_token_id=special.special_token_ids["eos"],
    )
    ours = opened(tmp_path, keys | {"tokenizer.chat_template": special.chat_template}).tokenizer
    chat = [{"role": "user", "content": TEXT}]
    assert ours.apply_chat_template(chat) == original.apply_chat_template(chat)
    assert ours.decode(ours.encode(TEXT)) == TEXT
    assert ours.get_vocab() == original.get_vocab()  # so either may draft for the other


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes(tmp_path):
    merges = [("h", "e"), ("▁", "t"), ("t", "h"), ("▁t", "he"), ("e", "n"), ("▁", "▁")]
    pieces = [a + b for a, b in merges] + [*"▁then"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    kinds = [TokenType.UNKNOWN, *[TokenType.CONTROL] * 2, *[TokenType.BYTE] * 256]
    keys = prefixed(
        model="llama",
        tokens=tokens,
        token_type=[*map(int, kinds + [TokenType.NORMAL] * len(pieces))],
        scores=[-float(id) for id in range(len(tokens))],
        bos_token_id=1,
    )
    ours, vocabulary = opened(tmp_path, keys).tokenizer, {t: id for id, t in enumerate(tokens)}
    original = LlamaTokenizer(vocab=vocabulary, merges=merges, add_bos_token=True)
    for text in ("the then  nth hen", "ten</s>the", TEXT):
        assert ours.encode(text) == original.encode(text)
        assert ours.decode(ours.encode(text)[1:]) == text


def test_the_file_alone_gives_end_tokens_defaults_and_a_template_for_tools(tmp_path):
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": 7, "top_k": 3}))
    (tmp_path / "chat_template.jinja").write_text("of another model")
    keys = {"general.sampling.temp": 0.6, "tokenizer.chat_template.tool_use": "{{ tools|length }}"}
    checkpoint = opened(tmp_path, tokenizer_keys() | keys)
    assert checkpoint.eos_token_ids == (2, 0)  # <|endoftext|> ends a text whatever the file names
    defaults = checkpoint.generation_config
    assert (defaults.temperature, defaults.top_k) == (pytest.approx(0.6), None)
    render, chat = checkpoint.tokenizer.apply_chat_template, [{"role": "user", "content": "Hi"}]
    assert render(chat, tokenize=False) == "<|im_start|>user\nHi<|im_end|>\n"
    assert render(chat, tools=[{"name": "search"}], tokenize=False) == "1"

"""Builds the tokenizer of a checkpoint's folder, from whichever kind of vocabulary it has."""

from base64 import b64decode
from pathlib import Path
from typing import TYPE_CHECKING

from .files import ModelError, first_line, read_json

if TYPE_CHECKING:  # transformers imports torch, so each function imports what it needs
    from transformers import PreTrainedTokenizerFast

_OLDER_VOCABULARIES = ("vocab.json", "vocab.txt", "*.model")
_KIMI_CLASS = "TikTokenTokenizer"
_KIMI_RESERVED_TOKENS = 256  # they follow the vocabulary, whether the config names them or not


def load_tokenizer(model: str, folder: Path) -> "PreTrainedTokenizerFast":
    """Return the folder's tokenizer, or raise `ModelError` if it has none that can be served."""
    try:
        if (folder / "tokenizer.json").is_file():
            return _from_transformers_files(model, folder)
        if (folder / "tekken.json").is_file():
            return _from_tekken(folder)
        if (folder / "tiktoken.model").is_file():
            return _from_tiktoken(model, folder)
        # Without a vocabulary, transformers would make up a tokenizer of only special tokens.
        if any(any(folder.glob(pattern)) for pattern in _OLDER_VOCABULARIES):
            return _from_transformers_files(model, folder)
    except ModelError:
        raise
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise ModelError(
            f"model {model!r} has an unusable tokenizer: {first_line(error)}"
        ) from error
    raise ModelError(f"model {model!r} needs a tokenizer.json, a tekken.json or a tiktoken.model")


def _from_transformers_files(model: str, folder: Path) -> "PreTrainedTokenizerFast":
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    # With mistral-common installed, transformers would otherwise prefer a tekken.json, and give
    # a tokenizer that has no `tokenizers` back end.
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
    if not isinstance(tokenizer, PreTrainedTokenizerFast):
        raise ModelError(f"model {model!r} needs a tokenizer.json")
    return tokenizer


def _from_tekken(folder: Path) -> "PreTrainedTokenizerFast":
    from transformers.integrations.mistral import convert_tekken_tokenizer

    tokenizer = convert_tekken_tokenizer(str(folder / "tekken.json"), _chat_template(folder))
    # Mistral's own tokenizer adds the start token, and the converter leaves it out.
    tokenizer.add_bos_token = True  # type: ignore[misc]  # mypy misses the setter
    return tokenizer


def _from_tiktoken(model: str, folder: Path) -> "PreTrainedTokenizerFast":
    """Build Kimi's tokenizer from its tiktoken.model.

    The file holds only the tokens' ranks. The splitting rule is in the model's own code, which is
    never run, so the rule that GGUF files use is taken.
    """
    from tokenizers import AddedToken
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter

    from .gguf.tokenizer import RULES

    class Converter(TikTokenConverter):
        @staticmethod
        def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
            """Read the ranks here, since tiktoken caches by path and would miss a changed file."""
            lines = filter(None, Path(tiktoken_url).read_bytes().splitlines())
            return {b64decode(token): int(rank) for token, rank in map(bytes.split, lines)}

    config = _tokenizer_config(folder)
    if (kind := config.get("tokenizer_class")) != _KIMI_CLASS:
        raise ModelError(
            f"model {model!r} has a tiktoken.model with the tokenizer_class {kind!r}, whose "
            f"splitting rule is unknown; supported: Kimi's {_KIMI_CLASS}, or a tokenizer.json"
        )
    [pattern] = RULES["kimi-k2"].patterns
    backend = Converter(str(folder / "tiktoken.model"), pattern).converted()
    named = {int(id): token for id, token in config.get("added_tokens_decoder", {}).items()}
    first = backend.get_vocab_size()
    tokens = [
        named.get(id, {"content": f"<|reserved_token_{id}|>"})
        for id in range(first, first + _KIMI_RESERVED_TOKENS)
    ]
    backend.add_tokens(
        [AddedToken(t["content"], special=t.get("special", True), normalized=False) for t in tokens]
    )
    roles = {key: config.get(key) for key in ("bos_token", "eos_token", "unk_token", "pad_token")}
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=_chat_template(folder), **roles
    )


def _tokenizer_config(folder: Path) -> dict:
    path = folder / "tokenizer_config.json"
    return read_json(path) if path.is_file() else {}


def _chat_template(folder: Path) -> str | None:
    path = folder / "chat_template.jinja"
    if path.is_file():
        return path.read_text("utf-8")
    return _tokenizer_config(folder).get("chat_template")

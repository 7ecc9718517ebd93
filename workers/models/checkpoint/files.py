"""Lists and reads a checkpoint's files, and says which one is at fault."""

import json
from pathlib import Path

_CONFIGS = (
    "generation_config.json",
    "hf_quant_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
_TOKENIZER = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tekken.json",
    "chat_template.jinja",
    "chat_template.json",
)
# These are read only when there is no tokenizer.json, so a copy that has one may lack them.
_VOCABULARIES = (
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "tokenizer.model",
    "tiktoken.model",
    "spiece.model",
    "sentencepiece.bpe.model",
)


class ModelError(ValueError):
    """A model cannot be found, read or run."""


def read_json(path: Path) -> dict:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return content


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def config_files(folder: Path) -> list[Path]:
    """The files besides config.json that shape a model's answers. Some may not exist."""
    return [*(folder / name for name in _CONFIGS), *sorted(folder.glob("[0-9]_*/config.json"))]


def tokenizer_files(folder: Path) -> list[Path]:
    """The files of the tokenizer and the chat template. Some may not exist."""
    names = _TOKENIZER if (folder / "tokenizer.json").is_file() else _TOKENIZER + _VOCABULARIES
    templates = sorted(folder.glob("additional_chat_templates/*.jinja"))
    return [*(folder / name for name in names), *templates]


def module_weight_files(folder: Path) -> list[Path]:
    """The weights of a sentence-transformers model's later modules, such as `2_Dense`."""
    return sorted(folder.glob("[0-9]_*/model.safetensors"))

"""Lists and reads a checkpoint's files, with errors that name the file at fault."""

import json
from pathlib import Path

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"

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
    """Read a JSON object from a file, or raise a `ModelError` that names the file."""
    try:
        content = json.loads(path.read_bytes(), object_hook=_with_special_floats)
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return content


def _with_special_floats(fields: dict) -> dict | float:
    """Decode `{"__float__": "Infinity"}` and the like, as transformers writes them in JSON."""
    special = len(fields) == 1 and fields.get("__float__") in ("Infinity", "-Infinity", "NaN")
    return float(fields["__float__"]) if special else fields


def first_line(error: Exception) -> str:
    """Return the first line of an error's message."""
    return str(error).strip().partition("\n")[0]


def config_files(folder: Path) -> list[Path]:
    """Return the files besides config.json that shape a model's answers. Some may not exist."""
    return [*(folder / name for name in _CONFIGS), *sorted(folder.glob("[0-9]_*/config.json"))]


def tokenizer_files(folder: Path) -> list[Path]:
    """Return the files of the tokenizer and the chat template. Some may not exist."""
    names = _TOKENIZER if (folder / "tokenizer.json").is_file() else _TOKENIZER + _VOCABULARIES
    templates = sorted(folder.glob("additional_chat_templates/*.jinja"))
    return [*(folder / name for name in names), *templates]


def weight_map(folder: Path) -> dict[str, str]:
    """Return the file name of each tensor from the index, or nothing if there is no index."""
    if not (index := folder / INDEX).is_file():
        return {}
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise ModelError(f"{index} must have a weight_map from tensors' names to files' names")
    return files


def module_weight_files(folder: Path) -> list[Path]:
    """Return the weight files of sentence-transformers modules, such as `2_Dense`."""
    return sorted(folder.glob("[0-9]_*/model.safetensors"))

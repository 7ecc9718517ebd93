"""One commit of a Hugging Face hub repository, as a folder in the hub's cache."""

from pathlib import Path

from huggingface_hub import snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

from .files import ModelError, first_line

_WEIGHTS = ["model*.safetensors", "model.safetensors.index.json", "*/model.safetensors"]
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
_OTHER_FORMATS = ["onnx/*", "openvino/*", "original/*"]
# The small files that are still read when there is a tokenizer.json. Without one that the
# repository has, the model would load and behave differently.
_ESSENTIAL = [
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "chat_template.*",
    "*processor_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "[0-9]_*/config.json",
]


def snapshot(repo: str, revision: str | None, weights: bool) -> Path:
    """The folder is named after the commit."""
    try:
        return Path(_download(repo, revision, _WEIGHTS if weights else []))
    except (OSError, ValueError, HfHubHTTPError) as error:
        raise ModelError(
            f"model {repo!r} is not a folder, and the Hugging Face hub did not give it: "
            f"{first_line(error)}"
        ) from error


def _download(repo: str, revision: str | None, weights: list[str]) -> str:
    try:
        return snapshot_download(
            repo,
            revision=revision,
            allow_patterns=_SMALL_FILES + weights,
            ignore_patterns=_OTHER_FORMATS,
        )
    except LocalEntryNotFoundError:  # out of reach; another program may have cached enough
        if not isinstance(try_to_load_from_cache(repo, "tokenizer.json", revision=revision), str):
            raise
    return snapshot_download(
        repo,
        revision=revision,
        allow_patterns=_ESSENTIAL + weights,
        ignore_patterns=_OTHER_FORMATS,
        local_files_only=True,
    )

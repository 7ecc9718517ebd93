"""One commit of a Hugging Face hub repository, as a folder in the hub's cache."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from huggingface_hub import HfApi, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import LocalEntryNotFoundError

from .files import INDEX, SINGLE_FILE, ModelError, first_line, weight_map

_MODULE_WEIGHTS = "*/model.safetensors"  # of sentence-transformers' dense layers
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
    with explained_failures(f"model {repo!r} is not a folder"):
        folder = Path(_download_small_files(repo, revision, [INDEX] if weights else []))
        if weights:
            _download_weights(repo, folder)
        return folder


def weight_file_names(folder: Path) -> list[str]:
    """The shards that the index names, whatever they are called, or else the one file."""
    return sorted(set(weight_map(folder).values())) or [SINGLE_FILE]


def tensor_names(repo: str, commit: str, folder: Path) -> set[str]:
    """From the index in `folder`, or else from the file's header. Downloads no weights."""
    with explained_failures(f"model {repo!r} has weights that are not cached"):
        listed = HfApi().list_repo_files(repo, revision=commit)
        if missing := sorted(set(weight_file_names(folder)).difference(listed)):
            raise ModelError(f"model {repo!r} has no {missing[0]}")
        if indexed := weight_map(folder):
            return set(indexed)
    return file_tensor_names(repo, commit, SINGLE_FILE)


def file_tensor_names(repo: str, commit: str, file_name: str) -> set[str]:
    """Return the names in the header of one safetensors file, without downloading its weights."""
    with explained_failures(f"model {repo!r} has a {file_name} that is not cached"):
        header = HfApi().parse_safetensors_file_metadata(repo, file_name, revision=commit)
        return set(header.tensors)


@contextmanager
def explained_failures(subject: str) -> Iterator[None]:
    """Turns whatever goes wrong on the way to the hub into a `ModelError` about `subject`."""
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # the HTTP client, its proxies and Xet share no narrower base
        cause = first_line(error) or type(error).__name__
        raise ModelError(f"{subject}, and the Hugging Face hub did not give it: {cause}") from error


def _download_weights(repo: str, folder: Path) -> None:
    download = partial(
        snapshot_download,
        repo,
        revision=folder.name,
        allow_patterns=[*map(glob.escape, weight_file_names(folder)), _MODULE_WEIGHTS],
        ignore_patterns=_OTHER_FORMATS,
    )
    try:
        download()
    except LocalEntryNotFoundError:  # out of reach; only the next call's error names the file
        download(local_files_only=True)


def _download_small_files(repo: str, revision: str | None, also_essential: list[str]) -> str:
    try:
        return snapshot_download(
            repo, revision=revision, allow_patterns=_SMALL_FILES, ignore_patterns=_OTHER_FORMATS
        )
    except LocalEntryNotFoundError:  # out of reach; another program may have cached enough
        if not isinstance(try_to_load_from_cache(repo, "tokenizer.json", revision=revision), str):
            raise
    return snapshot_download(
        repo,
        revision=revision,
        allow_patterns=_ESSENTIAL + also_essential,
        ignore_patterns=_OTHER_FORMATS,
        local_files_only=True,
    )

"""Downloads one commit of a Hugging Face hub repository into the hub's cache."""

import glob
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from huggingface_hub import HfApi, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import LocalEntryNotFoundError

from .files import INDEX, SINGLE_FILE, ModelError, first_line, weight_map
from .headers import Headers, TensorHeader

_HEADER_THREADS = 16  # a large model has hundreds of shards
_MODULE_WEIGHTS = "*/model.safetensors"  # the weights of sentence-transformers' Dense modules
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
_OTHER_FORMATS = ["onnx/*", "openvino/*", "original/*"]
# The small files that are still read when there is a tokenizer.json. If the cache lacked one that
# the repository has, the model would load but behave differently.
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
    """Download a model if need be, and return its folder, which is named after the commit."""
    with explained_failures(f"model {repo!r} is not a folder"):
        folder = Path(_download_small_files(repo, revision, [INDEX] if weights else []))
        if weights:
            _download_weights(repo, folder)
        return folder


def weight_file_names(folder: Path) -> list[str]:
    """Return the shards that the index names, or else the name of the single weights file."""
    return sorted(set(weight_map(folder).values())) or [SINGLE_FILE]


def tensor_headers(repo: str, commit: str, folder: Path) -> Headers:
    """Return the tensors in the headers of a model's files, without downloading their weights."""
    names = weight_file_names(folder)
    with explained_failures(f"model {repo!r} has weights that are not cached"):
        listed = HfApi().list_repo_files(repo, revision=commit)
    if missing := sorted(set(names).difference(listed)):
        raise ModelError(f"model {repo!r} has no {missing[0]}")
    with ThreadPoolExecutor(_HEADER_THREADS) as threads:
        files = threads.map(partial(file_headers, repo, commit), names)
        return {name: header for headers in files for name, header in headers.items()}


def file_headers(repo: str, commit: str, file_name: str) -> Headers:
    """Return the tensors in the header of one safetensors file."""
    with explained_failures(f"model {repo!r} has a {file_name} that is not cached"):
        header = HfApi().parse_safetensors_file_metadata(repo, file_name, revision=commit)
    return {name: TensorHeader(t.dtype, tuple(t.shape)) for name, t in header.tensors.items()}


@contextmanager
def explained_failures(subject: str) -> Iterator[None]:
    """Turn any failure to reach the hub into a `ModelError` that begins with `subject`."""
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
    # The hub is out of reach, and only this next call names the missing file.
    except LocalEntryNotFoundError:
        download(local_files_only=True)


def _download_small_files(repo: str, revision: str | None, also_essential: list[str]) -> str:
    try:
        return snapshot_download(
            repo, revision=revision, allow_patterns=_SMALL_FILES, ignore_patterns=_OTHER_FORMATS
        )
    # The hub is out of reach, but another program may have cached enough.
    except LocalEntryNotFoundError:
        if not isinstance(try_to_load_from_cache(repo, "tokenizer.json", revision=revision), str):
            raise
    return snapshot_download(
        repo,
        revision=revision,
        allow_patterns=_ESSENTIAL + also_essential,
        ignore_patterns=_OTHER_FORMATS,
        local_files_only=True,
    )

"""Finds and fetches a GGUF model on the hub that is named like `REPO:Q4_K_M`."""

import re
from contextlib import suppress
from functools import partial
from pathlib import Path

from huggingface_hub import (
    HfApi,
    get_hf_file_metadata,
    get_session,
    hf_hub_download,
    hf_hub_url,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.errors import HTTPError, RevisionResolutionError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from ..files import ModelError, first_line
from ..hub import explained_failures
from .file import SPLIT, GgufFile, GgufSplit, split_names
from .projector import best_first

_FAILURES = (OSError, ValueError, HTTPError, RevisionResolutionError)


def fetch(repo: str, tag: str, revision: str | None, weights: bool) -> tuple[str, list[GgufSplit]]:
    """Return the commit and the model's splits.

    Without `weights`, a file that is not cached is not downloaded, but read by ranges.
    """
    with explained_failures(f"model '{repo}:{tag}' is not a file"):
        commit = HfApi().resolve_revision(repo, revision=revision).resolved
        names = split_names(_find_file(repo, tag, commit))
        return commit, [_open_split(repo, commit, name, weights) for name in names]


def fetch_projector(repo: str, commit: str, weights: bool) -> GgufFile | None:
    """Return the repository's `mmproj` file, if it has one."""
    with explained_failures(f"model {repo!r} has an mmproj file that is not cached"):
        names = best_first(_file_names(repo, commit))
        return GgufFile([_open_split(repo, commit, names[0], weights)]) if names else None


def _file_names(repo: str, commit: str) -> list[str]:
    """Return the repository's files, or only the cached ones if the hub is out of reach."""
    try:
        return HfApi().list_repo_files(repo, revision=commit)
    except _FAILURES:
        with suppress(*_FAILURES):
            return _cached_names(repo, commit)
        raise


def _find_file(repo: str, tag: str, commit: str) -> str:
    """Return the name of the file that `tag` means."""
    try:
        names = HfApi().list_repo_files(repo, revision=commit)
    except _FAILURES:  # the hub is out of reach, so look in the cache
        with suppress(*_FAILURES):
            return _choose_file(repo, tag, _cached_names(repo, commit))
        raise
    return _choose_file(repo, tag, names)


def _cached_names(repo: str, commit: str) -> list[str]:
    cached = snapshot_download(repo, revision=commit, allow_patterns=[], local_files_only=True)
    return [path.relative_to(cached).as_posix() for path in Path(cached).rglob("*.gguf")]


def _choose_file(repo: str, tag: str, names: list[str]) -> str:
    """Return the one name that matches `tag`, which is a type or a whole file name.

    If a model is there both whole and split, the whole file is chosen.
    """
    models: dict[str, str] = {}
    for name in sorted(names, key=len):
        if name.endswith(".gguf") and "mmproj" not in name:
            models.setdefault(SPLIT.sub("", name), name)
    ending = re.compile(rf"(^|[-._/]){re.escape(tag.removesuffix('.gguf'))}\.gguf$", re.IGNORECASE)
    matches = [tag] if tag in names else [models[model] for model in models if ending.search(model)]
    if len(matches) != 1:
        choices = ", ".join(sorted(matches or models.values())) or "none"
        raise ModelError(
            f"{repo} has {len(matches) or 'no'} GGUF files for {tag!r}; after the colon, give the "
            f"type or the name of one of these: {choices}"
        )
    return matches[0]


def _open_split(repo: str, commit: str, name: str, weights: bool) -> GgufSplit:
    if weights or isinstance(try_to_load_from_cache(repo, name, revision=commit), str):
        return GgufSplit.at(Path(hf_hub_download(repo, name, revision=commit)))
    url = hf_hub_url(repo, name, revision=commit)
    return GgufSplit(
        f"{repo}/{name}", get_hf_file_metadata(url).size or 0, partial(_read_range, url)
    )


def _read_range(url: str, offset: int, length: int) -> bytearray:
    headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + length - 1}"}
    try:
        response = get_session().get(url, headers=headers, follow_redirects=True, timeout=60)
        hf_raise_for_status(response)
    except _FAILURES as error:
        raise ModelError(f"could not be read from the hub: {first_line(error)}") from error
    whole = response.status_code == 200  # a mirror may ignore the range
    return bytearray(response.content[offset : offset + length] if whole else response.content)

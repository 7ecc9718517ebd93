"""`REPO:Q4_K_M`: one of a hub repository's GGUF files, with its splits."""

import re
from functools import partial
from pathlib import Path

from huggingface_hub import (
    get_hf_file_metadata,
    get_session,
    hf_hub_download,
    hf_hub_url,
    list_repo_files,
    snapshot_download,
)
from huggingface_hub.errors import HTTPError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from ..files import ModelError, first_line
from .file import SPLIT, Part, splits

_FAILURES = (OSError, ValueError, HTTPError)


def fetch(repo: str, tag: str, revision: str | None, weights: bool) -> tuple[Path, list[Part]]:
    """The folder is named after the commit. Without `weights`, what is not cached stays remote."""
    try:
        folder = Path(snapshot_download(repo, revision=revision, allow_patterns=[]))
        names = splits(_choose(repo, tag, _listing(repo, folder)))
        return folder, [_part(repo, folder, name, weights) for name in names]
    except ModelError:
        raise
    except _FAILURES as error:
        raise ModelError(
            f"model '{repo}:{tag}' is not a file, and the Hugging Face hub did not give it: "
            f"{first_line(error)}"
        ) from error


def _listing(repo: str, folder: Path) -> list[str]:
    try:
        return list_repo_files(repo, revision=folder.name)
    except _FAILURES:  # out of reach
        return [path.relative_to(folder).as_posix() for path in folder.rglob("*")]


def _choose(repo: str, tag: str, names: list[str]) -> str:
    """By its type or its whole name. Where a model is there both whole and split, the whole."""
    models: dict[str, str] = {}
    for name in sorted(names, key=len):
        if name.endswith(".gguf") and "mmproj" not in name:
            models.setdefault(SPLIT.sub("", name), name)
    ending = re.compile(rf"(^|[-._/]){re.escape(tag.removesuffix('.gguf'))}\.gguf$", re.IGNORECASE)
    found = [tag] if tag in names else [models[each] for each in models if ending.search(each)]
    if len(found) != 1:
        offered = ", ".join(sorted(found or models.values())) or "none"
        raise ModelError(
            f"{repo} has {len(found) or 'no'} GGUF files for {tag!r}; after the colon, give the "
            f"type or the name of one of these: {offered}"
        )
    return found[0]


def _part(repo: str, folder: Path, name: str, weights: bool) -> Part:
    if weights or (folder / name).is_file():
        return Part.at(Path(hf_hub_download(repo, name, revision=folder.name)))
    url = hf_hub_url(repo, name, revision=folder.name)
    return Part(f"{repo}/{name}", get_hf_file_metadata(url).size or 0, partial(_read, url))


def _read(url: str, offset: int, length: int) -> bytearray:
    headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + length - 1}"}
    try:
        response = get_session().get(url, headers=headers, follow_redirects=True, timeout=60)
        hf_raise_for_status(response)
    except _FAILURES as error:
        raise ModelError(f"could not be read from the hub: {first_line(error)}") from error
    whole = response.status_code == 200  # a mirror may know no ranges
    return bytearray(response.content[offset : offset + length] if whole else response.content)

"""Confines the paths, repositories and hosts that a load or a weight update may name.

The admin key lets its holder choose models. It must not let them read the server's other files,
write where they like, or make the server call other hosts.
"""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from os.path import expanduser, lexists, realpath
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel

from ...configs.base import FileName
from ...configs.settings import ModelSettings, Settings
from ..api.errors import Forbidden
from ..frontend.options.validation import shown
from .platform import Served

_REPOSITORY = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?::[^:]+)?")  # OWNER/NAME, or that and :TYPE
_FILE_NAME_MARK = get_args(FileName)[1]


class Sources:
    """What a loaded model may name: what `loading` allows, and what the config names itself."""

    def __init__(self, settings: Settings) -> None:
        self._folders = settings.loading.folders
        self._repositories = settings.loading.repositories
        self._configured = {
            pair
            for served in settings.served
            for pair in (*_weights(served), *_files(served), *_hosts(served))
        }

    def check(self, settings: Served, trusted: bool) -> None:
        """Raise `Forbidden` if the settings name something that is not allowed.

        A caller who is not `trusted` gets only what is listed. An error does not reveal whether a
        path exists.
        """
        for key, value in _weights(settings):
            if (key, value) not in self._configured and not self._allows_weights(value, trusted):
                raise Forbidden(
                    f"{key} is {shown(value)}, but must lie inside one of loading.folders, or "
                    "match one of loading.repositories.",
                    key,
                )
        for key, value in _files(settings):
            if (key, value) not in self._configured and not self._is_in_folders(value):
                raise Forbidden(
                    f"{key} is {shown(value)}, but must lie inside one of loading.folders, or be "
                    "the same as in the server's config.",
                    key,
                )
        for key, value in set(_hosts(settings)) - self._configured:
            raise Forbidden(f"{key} has {shown(value)}, which the server's config does not.", key)

    def check_update(self, folder: str, trusted: bool) -> None:
        """Raise `Forbidden` unless a model could be loaded from a weight update's folder."""
        if ("model", folder) not in self._configured and not self._allows_weights(folder, trusted):
            raise Forbidden(
                f"weight_dir is {shown(folder)}, but must lie inside one of loading.folders.",
                "weight_dir",
            )

    def _allows_weights(self, value: str, trusted: bool) -> bool:
        # The name is a path if one exists, and otherwise a repository, as `Checkpoint.open` has it.
        repository = _REPOSITORY.fullmatch(value)
        if not repository or (value.endswith(".gguf") and ":" not in value) or lexists(value):
            return trusted if self._folders is None else self._is_in_folders(value)
        if self._repositories is None:
            return trusted
        return any(fnmatchcase(repository[1], pattern) for pattern in self._repositories)

    def _is_in_folders(self, value: str) -> bool:
        if "\0" in value:
            return False
        path = Path(realpath(expanduser(value)))
        return any(path.is_relative_to(realpath(folder)) for folder in self._folders or ())


def _weights(settings: Served) -> Iterator[tuple[str, str]]:
    """Yield the keys that name checkpoints and adapters, of which only a model's files are read."""
    yield "model", settings.model
    if isinstance(settings, ModelSettings):
        if settings.speculation.draft_model:
            yield "speculation.draft_model", settings.speculation.draft_model
        if settings.lora.folder:
            yield "lora.folder", realpath(expanduser(settings.lora.folder))
        for folder in settings.lora.adapters.values():
            yield "lora.adapters", realpath(expanduser(folder))


def _files(section: BaseModel, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield every key of the type `FileName` that is set, such as a template or a tier's folder."""
    for name, field in type(section).model_fields.items():
        value = getattr(section, name)
        if isinstance(value, BaseModel):
            yield from _files(value, f"{prefix}{name}.")
        elif value and (_FILE_NAME_MARK in field.metadata or _has_file_name(field.annotation)):
            is_template_text = name == "chat_template" and ("{{" in value or "{%" in value)
            if not is_template_text:
                for path in [value] if isinstance(value, str) else value:
                    yield prefix + name, path


def _has_file_name(annotation: Any) -> bool:
    return any(each is _FILE_NAME_MARK or _has_file_name(each) for each in get_args(annotation))


def _hosts(settings: Served) -> Iterator[tuple[str, str]]:
    if isinstance(settings, ModelSettings):
        for host in settings.images.allowed_hosts:
            yield "images.allowed_hosts", host

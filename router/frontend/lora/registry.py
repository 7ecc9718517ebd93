"""The LoRA adapters that a server offers.

A request carries its adapter's path and digest, so workers need no list of adapters.
"""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ....configs.engine import LoraSettings
from ....workers.common.adapter_files import FILES, AdapterError, AdapterFiles
from ....workers.common.protocol.errors import InvalidRequest, NotFound, RequestError
from ....workers.common.protocol.requests import Adapter
from ....workers.common.protocol.worker_info import LoraTargets
from ....workers.models.checkpoint import check_tokenizer
from .table import Entry, LocalStore, Store, read_entry, write_entry

MAX_NAME_LENGTH = 256


class AdapterRegistry:
    """Finds adapters by name, among those of the config and those loaded while serving.

    The latter are read from the shared store at each use, so no router has a stale view.
    """

    def __init__(self, models: Mapping[str, LoraSettings], store: Store | None = None) -> None:
        """Reads the files of the config's adapters, so it blocks."""
        self.folders = {
            model: _resolved(lora.folder) for model, lora in models.items() if lora.folder
        }
        self._store = store or LocalStore()
        self._configured = {
            name: Entry(model, AdapterFiles.read(folder).adapter(name, folder))
            for model, lora in models.items()
            for name, folder in zip(
                lora.adapters, map(_resolved, lora.adapters.values()), strict=True
            )
        }

    def combine(self, parts: Sequence["AdapterRegistry"]) -> None:
        """Offer the folders and configured adapters of `parts` from now on, and no others."""
        self.folders = {model: root for part in parts for model, root in part.folders.items()}
        self._configured = {name: each for part in parts for name, each in part._configured.items()}

    async def find(self, name: str) -> Entry | None:
        """Returns the adapter of this name, or None."""
        if name in self._configured or not self.folders or len(name) > MAX_NAME_LENGTH:
            return self._configured.get(name)
        return await asyncio.to_thread(self._loaded, name)

    async def entries(self) -> list[Entry]:
        """Returns all the adapters, with those of the config first."""
        loaded = await asyncio.to_thread(self._all_loaded) if self.folders else []
        return [*self._configured.values(), *loaded]

    async def load(
        self, name: str, path: str, model: str, targets: LoraTargets, replace: bool
    ) -> None:
        """Validates the adapter at `path` against the model's `targets`, and stores it."""
        self._check_changeable(name)
        entry = Entry(model, await asyncio.to_thread(self._read, name, path, model, targets))
        if not await asyncio.to_thread(self._store.put, name, write_entry(entry), replace):
            raise InvalidRequest(
                f"lora_name is {name!r}, which is loaded already; unload it, or set load_inplace.",
                "lora_name",
            )

    async def unload(self, name: str) -> None:
        self._check_changeable(name)
        if not await asyncio.to_thread(self._store.delete, name):
            raise NotFound(f"lora_name is {name!r}, which is not a loaded adapter.", "lora_name")

    def _loaded(self, name: str) -> Entry | None:
        """Returns a stored adapter, unless its model has gone or no longer allows its folder."""
        if (value := self._store.get(name)) is None:
            return None
        entry = read_entry(name, value)
        root = self.folders.get(entry.model)
        return entry if root and Path(entry.adapter.path).is_relative_to(root) else None

    def _all_loaded(self) -> list[Entry]:
        entries = []
        for name in sorted(self._store.names()):
            with suppress(RequestError):  # an entry in a later format must not hide the rest
                entries.append(self._loaded(name))
        return [entry for entry in entries if entry]

    def _check_changeable(self, name: str) -> None:
        if name in self._configured:
            raise InvalidRequest(
                f"lora_name is {name!r}, which is in the server's config and changes only there.",
                "lora_name",
            )

    def _read(self, name: str, path: str, model: str, targets: LoraTargets) -> Adapter:
        folder = _confined(path, self.folders[model])
        try:
            files = AdapterFiles.read(folder)
            files.modules(targets)
            check_tokenizer(files)
        except AdapterError as error:
            raise InvalidRequest(f"The adapter in {path!r} {error}.", "lora_path") from None
        return files.adapter(name, folder)


def _resolved(folder: str) -> Path:
    return Path(folder).expanduser().resolve()


def _confined(path: str, root: Path) -> Path:
    """Resolves a client's path, and refuses it unless it and its files lie inside `root`.

    The refusal reveals nothing of what lies outside. If a file is swapped for a link later, the
    worker's check of the digest fails.
    """
    try:
        folder = (root / path).resolve()
        paths = [folder, *((folder / name).resolve() for name in FILES)]
        if all(resolved.is_relative_to(root) for resolved in paths):
            return folder
    except (OSError, RuntimeError, ValueError):  # a loop of links, or a null character
        pass
    raise InvalidRequest(
        f"lora_path is {path!r}, but it and its files must lie inside lora.folder, links resolved.",
        "lora_path",
    )

"""The table of adapters loaded while serving. It outlives routers, so it is a stored format.

An entry is a JSON object with a `version`. Version 1 (prefixserve 0.1.0) was a pickle.
"""

import json
import pickle
from io import BytesIO
from typing import Any, NamedTuple, Protocol

from ....workers.common.protocol.errors import RequestError
from ....workers.common.protocol.requests import Adapter

VERSION = 2


class Entry(NamedTuple):
    """An adapter, and the name of its base model."""

    model: str
    adapter: Adapter


class Store(Protocol):
    """A key-value store that all routers share. Each call is atomic, and may block."""

    def get(self, name: str) -> bytes | None: ...

    def put(self, name: str, value: bytes, replace: bool) -> bool:
        """Stores the value unless the name exists and `replace` is false.

        Returns whether it did.
        """

    def delete(self, name: str) -> bool: ...

    def names(self) -> list[str]: ...


class LocalStore:
    """A store in memory, for a router that shares its adapters with no other."""

    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}

    def get(self, name: str) -> bytes | None:
        return self._values.get(name)

    def put(self, name: str, value: bytes, replace: bool) -> bool:
        if replace:
            self._values[name] = value
        return self._values.setdefault(name, value) is value

    def delete(self, name: str) -> bool:
        return self._values.pop(name, None) is not None

    def names(self) -> list[str]:
        return list(self._values)


def write_entry(entry: Entry) -> bytes:
    """Encodes an entry in the latest version."""
    model, adapter = entry
    fields = {"name": adapter.name, "digest": adapter.digest.hex(), "path": adapter.path}
    own_tokenizer = {"own_tokenizer": True} if adapter.own_tokenizer else {}
    return json.dumps({"version": VERSION, "model": model} | fields | own_tokenizer).encode()


def read_entry(name: str, value: bytes) -> Entry:
    """Decodes a stored entry of any version so far."""
    if value.startswith(pickle.PROTO):
        model, old = _Version1Unpickler(BytesIO(value)).load()
        return Entry(model, Adapter(*old.fields))
    fields = json.loads(value)
    if fields["version"] != VERSION:
        raise RequestError(
            f"The adapter {name!r} is stored in format {fields['version']}, but this router reads "
            f"1 and {VERSION}. Load it again with load_inplace, or upgrade the router."
        )
    digest = bytes.fromhex(fields["digest"])
    adapter = Adapter(fields["name"], digest, fields["path"], fields.get("own_tokenizer", False))
    return Entry(fields["model"], adapter)


class _PickledAdapter:
    """Receives the fields of the `Adapter` in a version 1 entry."""

    def __setstate__(self, fields: list[Any]) -> None:
        self.fields = fields  # name, digest and path


class _Version1Unpickler(pickle.Unpickler):
    """Reads a version 1 entry without importing anything.

    The class names below are those inside the stored bytes. They must stay as they are when today's
    classes move.
    """

    def find_class(self, module: str, name: str) -> type:
        return {
            "prefixserve.router.adapters.Entry": Entry,
            "prefixserve.workers.protocol.requests.Adapter": _PickledAdapter,
        }[f"{module}.{name}"]

"""The disk tier's page files: a header, a checksum and the bytes of one page."""

import os
import struct
from pathlib import Path

import numpy as np

from ...pool import Page
from ..checksum import CHECKSUM_BYTES, PageChecksum, name_of

VERSION = 1
PRIVATE_FILE = 0o600
PRIVATE_FOLDER = 0o700
_MAGIC = b"PFXKV\0"
_HEADER = struct.Struct("<6sHQd")  # magic, version, bytes of KV, when it was written
_OVERHEAD = _HEADER.size + CHECKSUM_BYTES
_SECTOR_BYTES = 4096
_INDEX_BYTES = 512  # allowed for each entry in the index


class BadEntry(OSError):
    """A page's file is corrupt or expired, or could not be written whole."""


def cost_of(page_bytes: int) -> int:
    """Return the bytes that an entry counts for: its file in whole sectors, and its index row."""
    return -(-(_OVERHEAD + page_bytes) // _SECTOR_BYTES) * _SECTOR_BYTES + _INDEX_BYTES


def open_private(path: str | Path, flags: int) -> int:
    """Open or create a file that only this user can read, without following a link."""
    return os.open(path, flags | os.O_CREAT | os.O_NOFOLLOW, PRIVATE_FILE)


class Files:
    """Reads and writes page files. Nothing is synced: one cut short by a crash fails its check."""

    def __init__(self, folder: Path, checksum: PageChecksum) -> None:
        self._folder = folder
        self._checksum = checksum

    def path(self, space: bytes, page: Page) -> str:
        name = name_of(space, page).hex()
        return f"{self._folder}/{name[:2]}/{name[2:]}"

    def read(self, page: Page, row: np.ndarray, oldest_s: float) -> None:
        """Read a page into `row`. Raise `OSError` if it is bad, or written before `oldest_s`."""
        path = self.path(self._checksum.space, page)
        head = bytearray(_OVERHEAD)
        with open(path, "rb", buffering=0) as file:
            size = os.preadv(file.fileno(), [head, row.data], 0)
        header = bytes(head[: _HEADER.size])
        stored_checksum = head[_HEADER.size :]
        magic, version, length, written_s = _HEADER.unpack(header)
        if (magic, version, length, size) != (_MAGIC, VERSION, len(row), _OVERHEAD + len(row)):
            raise BadEntry(f"{path} is cut short, or of another format")
        if stored_checksum != self._checksum.checksum(page, row, header):
            raise BadEntry(f"{path} fails its checksum")
        if written_s < oldest_s:
            raise BadEntry(f"{path} has expired")

    def write(self, page: Page, row: np.ndarray, now_s: float) -> None:
        """Write a page to a `.part` file and rename that, so that no reader sees half of it."""
        path = self.path(self._checksum.space, page)
        header = _HEADER.pack(_MAGIC, VERSION, len(row), now_s)
        parts = [memoryview(header + self._checksum.checksum(page, row, header)), row.data]
        try:
            file = open_private(f"{path}.part", os.O_WRONLY | os.O_TRUNC)
        except FileNotFoundError:
            Path(path).parent.mkdir(PRIVATE_FOLDER, exist_ok=True)
            file = open_private(f"{path}.part", os.O_WRONLY | os.O_TRUNC)
        try:
            if os.writev(file, parts) < _OVERHEAD + len(row):
                raise BadEntry(f"only a part of {path} could be written")
        finally:
            os.close(file)
        os.rename(f"{path}.part", path)

    def remove(self, space: bytes, page: Page, whole: bool) -> None:
        """Delete a page's file. If the entry is not `whole`, delete its `.part` file too."""
        path = self.path(space, page)
        if not whole:
            Path(f"{path}.part").unlink(missing_ok=True)
        Path(path).unlink(missing_ok=True)

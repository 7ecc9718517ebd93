"""One file for each page."""

import os
import struct
from pathlib import Path

import numpy as np

from ...pool import Page
from ..checksum import CHECKSUM_BYTES, PageChecksum, name_of

VERSION = 1
PRIVATE_FILE, PRIVATE_FOLDER = 0o600, 0o700
_MAGIC = b"PFXKV\0"
_HEADER = struct.Struct("<6sHQd")  # magic, version, bytes of KV, when it was written
_OVERHEAD = _HEADER.size + CHECKSUM_BYTES
_SECTOR_BYTES, _INDEX_BYTES = 4096, 512


class BadEntry(OSError):
    pass


def cost_of(page_bytes: int) -> int:
    """What an entry counts for: its file in whole sectors, and its part of the index."""
    return -(-(_OVERHEAD + page_bytes) // _SECTOR_BYTES) * _SECTOR_BYTES + _INDEX_BYTES


def open_private(path: str | Path, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT | os.O_NOFOLLOW, PRIVATE_FILE)


class Files:
    """Nothing is synced: after a power cut, an entry that is incomplete fails its checksum."""

    def __init__(self, folder: Path, checksum: PageChecksum) -> None:
        self._folder, self._checksum = folder, checksum

    def path(self, space: bytes, page: Page) -> str:
        name = name_of(space, page).hex()
        return f"{self._folder}/{name[:2]}/{name[2:]}"

    def read(self, page: Page, row: np.ndarray, oldest_s: float) -> None:
        """Raises `OSError` unless `row` then holds the page."""
        path, head = self.path(self._checksum.space, page), bytearray(_OVERHEAD)
        with open(path, "rb", buffering=0) as file:
            size = os.preadv(file.fileno(), [head, row.data], 0)
        header, stored = bytes(head[: _HEADER.size]), head[_HEADER.size :]
        magic, version, length, written_s = _HEADER.unpack(header)
        if (magic, version, length, size) != (_MAGIC, VERSION, len(row), _OVERHEAD + len(row)):
            raise BadEntry(f"{path} is cut short, or of another format")
        if stored != self._checksum.checksum(page, row, header):
            raise BadEntry(f"{path} fails its checksum")
        if written_s < oldest_s:
            raise BadEntry(f"{path} has expired")

    def write(self, page: Page, row: np.ndarray, now_s: float) -> None:
        path, header = (
            self.path(self._checksum.space, page),
            _HEADER.pack(_MAGIC, VERSION, len(row), now_s),
        )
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
        path = self.path(space, page)
        for each in [path] if whole else [f"{path}.part", path]:
            Path(each).unlink(missing_ok=True)

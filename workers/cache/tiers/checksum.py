"""Names and checksums for pages that leave the process."""

import json
import struct
from collections.abc import Sequence
from hashlib import sha256

import numpy as np
from xxhash import xxh3_128

from ...common.protocol.hashing import WorkerIdentity
from ..pool import Page

CHECKSUM_BYTES = 16


class PageChecksum:
    """Computes checksums that tie a page's bytes to its name and to the worker's identity.

    A page's hash covers its tokens, images, adapter and salt. `space` is a digest of all else that
    decides its bits, so workers can use each other's pages only if their spaces are equal.
    """

    def __init__(self, identity: WorkerIdentity, page_bytes: Sequence[int]) -> None:
        described = json.dumps([identity.describe(), page_bytes], sort_keys=True)
        self.space = sha256(described.encode()).digest()[:16]

    def checksum(self, page: Page, data: np.ndarray, header: bytes = b"") -> bytes:
        """Return the XXH3-128 of the page's name, a file's `header` and the page's `data`."""
        digest = xxh3_128(name_of(self.space, page) + header)
        digest.update(data.data)
        return digest.digest()


def name_of(space: bytes, page: Page) -> bytes:
    """Return the 16 bytes that name a page among those of all worker identities."""
    key, group = page
    return sha256(space + struct.pack("<i", group) + key).digest()[:16]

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
    """A page's hash covers its tokens, images, adapter and salt. This adds the worker."""

    def __init__(self, identity: WorkerIdentity, page_bytes: Sequence[int]) -> None:
        described = json.dumps([identity.describe(), page_bytes], sort_keys=True)
        self.space = sha256(described.encode()).digest()[:16]

    def checksum(self, page: Page, data: np.ndarray, header: bytes = b"") -> bytes:
        digest = xxh3_128(name_of(self.space, page) + header)
        digest.update(data.data)
        return digest.digest()


def name_of(space: bytes, page: Page) -> bytes:
    return sha256(space + struct.pack("<i", page[1]) + page[0]).digest()[:16]

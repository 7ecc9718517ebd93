"""Bounds the memory of all request bodies, from their first byte until their replies begin."""

import asyncio
import time
from collections import Counter

from starlette.types import ASGIApp, Receive, Scope, Send

from ....configs.api import Limits

# Smaller bodies are not counted, since a connection's buffers hold as much anyway.
_FREE_BYTES = 2**16
_KEY = "prefixserve.upload"


class Upload:
    """One request's part of the budget. The budget refuses it by expiring its read deadline."""

    def __init__(self, budget: "UploadBudget") -> None:
        self.tenant = ""
        self.bytes = 0
        self.grown_at = 0.0
        self.deadline: asyncio.Timeout | None = None  # set only while the body is being read
        self.refused = False
        self._budget = budget

    def grow(self, size: int) -> None:
        """Record that `size` bytes of the body have arrived so far."""
        if size > _FREE_BYTES and not self.refused:
            self._budget.reserve(self, size)

    def release(self) -> None:
        if self.bytes:
            self._budget.release(self)


class UploadBudget:
    """Middleware that gives each request an `Upload`, and bounds their total size.

    When the budget runs out, the tenant that holds the most bytes loses its upload that has been
    stalled longest.
    """

    def __init__(self, app: ASGIApp, limits: Limits) -> None:
        self._app = app
        self._spare_bytes = max(limits.total_body_bytes, limits.body_bytes)
        self._uploads: set[Upload] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        upload = scope[_KEY] = Upload(self)
        try:
            await self._app(scope, receive, send)
        finally:
            upload.release()

    def reserve(self, upload: Upload, size: int) -> None:
        """Grow `upload` to `size` bytes, and refuse uploads until the total fits again."""
        self._spare_bytes -= size - upload.bytes
        upload.bytes = size
        upload.grown_at = time.monotonic()
        self._uploads.add(upload)
        while self._spare_bytes < 0:
            self._refuse_one()

    def release(self, upload: Upload) -> None:
        self._spare_bytes += upload.bytes
        upload.bytes = 0
        self._uploads.discard(upload)

    def _refuse_one(self) -> None:
        bytes_by_tenant: Counter[str] = Counter()
        for upload in self._uploads:
            bytes_by_tenant[upload.tenant] += upload.bytes
        reading = (upload for upload in self._uploads if upload.deadline)
        loser = max(reading, key=lambda upload: (bytes_by_tenant[upload.tenant], -upload.grown_at))
        self.release(loser)
        loser.refused = True
        if loser.deadline and not loser.deadline.expired():
            loser.deadline.reschedule(0)


def upload_of(scope: Scope) -> Upload | None:
    """Return the request's upload, or None if the caller is in this process."""
    return scope.get(_KEY)

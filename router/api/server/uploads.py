"""One budget for the bodies of all requests, from their first byte until their answers begin."""

import asyncio
import time
from collections import Counter

from starlette.types import ASGIApp, Receive, Scope, Send

from ....configs.api import Limits

_FREE_BYTES = 2**16  # about what a connection's buffers hold anyway
_KEY = "prefixserve.upload"


class Upload:
    """One request's part of the budget. A refusal comes as the early end of its deadline."""

    def __init__(self, budget: "UploadBudget") -> None:
        self.tenant, self.bytes, self.grown_at = "", 0, 0.0
        self.deadline: asyncio.Timeout | None = None  # while it is being read
        self.refused = False
        self._budget = budget

    def grow(self, size: int) -> None:
        if size > _FREE_BYTES and not self.refused:
            self._budget.reserve(self, size)

    def release(self) -> None:
        if self.bytes:
            self._budget.release(self)


class UploadBudget:
    """Middleware. When it is spent, the tenant that holds most loses its most stalled upload."""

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
        self._spare_bytes -= size - upload.bytes
        upload.bytes, upload.grown_at = size, time.monotonic()
        self._uploads.add(upload)
        while self._spare_bytes < 0:
            self._refuse_one()

    def release(self, upload: Upload) -> None:
        self._spare_bytes += upload.bytes
        upload.bytes = 0
        self._uploads.discard(upload)

    def _refuse_one(self) -> None:
        held: Counter[str] = Counter()
        for each in self._uploads:
            held[each.tenant] += each.bytes
        reading = (each for each in self._uploads if each.deadline)
        loser = max(reading, key=lambda each: (held[each.tenant], -each.grown_at))
        self.release(loser)
        loser.refused = True
        if loser.deadline and not loser.deadline.expired():
            loser.deadline.reschedule(0)


def upload_of(scope: Scope) -> Upload | None:
    """None for a caller in this process."""
    return scope.get(_KEY)

"""Stored responses: held in a router's memory, private to a tenant, and bounded in size and age.

A response stays at the router that made it, so storing one costs no message. A router that lacks a
response asks the others for it.
"""

import asyncio
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from starlette.requests import Request as HttpRequest

from .....configs.api import ResponseStoreSettings
from .....workers.common.protocol.errors import Unavailable

_OBJECT_BYTES = 200  # what Python needs to hold one response or item, besides its text
_POINTER_BYTES = 8
_SWEEP_S = 60


@dataclass(frozen=True, slots=True)
class StoredResponse:
    """A finished response and its conversation. Each part is JSON text."""

    settings: bytes  # the fields that the response repeats from its request, such as `tools`
    result: bytes  # its other fields, except `output`
    history: tuple[bytes, ...]  # its input items, after those of the responses that it continues
    output: tuple[bytes, ...]

    def parts(self) -> Iterator[bytes]:
        yield from (self.settings, self.result, *self.history, *self.output)

    @property
    def overhead_bytes(self) -> int:
        return _OBJECT_BYTES + _POINTER_BYTES * (len(self.history) + len(self.output))


@dataclass(frozen=True, slots=True)
class StoreQuery:
    """What one router asks of another's store."""

    action: Literal["read", "read output", "delete", "delete all"]
    tenant: str
    ids: tuple[str, ...] = ()


Found = dict[str, StoredResponse]  # by id
AskRouters = Callable[[StoreQuery], Awaitable[list[Found]]]


class _TenantResponses:
    """One tenant's responses, least recently used first.

    The turns of a conversation repeat most of their items, so equal parts are held only once.
    """

    def __init__(self) -> None:
        self.responses: OrderedDict[str, StoredResponse] = OrderedDict()
        self.used_at: dict[str, float] = {}
        self.size_bytes = 0
        self._parts: dict[bytes, bytes] = {}
        self._references: Counter[bytes] = Counter()

    @property
    def oldest_id(self) -> str:
        return next(iter(self.responses))

    def add(self, id: str, response: StoredResponse, now: float) -> None:
        self.responses[id] = StoredResponse(
            self._hold(response.settings),
            self._hold(response.result),
            tuple(map(self._hold, response.history)),
            tuple(map(self._hold, response.output)),
        )
        self.used_at[id] = now
        self.size_bytes += response.overhead_bytes

    def use(self, id: str, now: float) -> StoredResponse:
        self.responses.move_to_end(id)
        self.used_at[id] = now
        return self.responses[id]

    def remove(self, id: str) -> None:
        response = self.responses.pop(id)
        del self.used_at[id]
        self.size_bytes -= response.overhead_bytes
        for part in response.parts():
            self._references[part] -= 1
            if not self._references[part]:
                del self._references[part], self._parts[part]
                self.size_bytes -= _size_of(part)

    def _hold(self, part: bytes) -> bytes:
        if part not in self._parts:
            self._parts[part] = part
            self.size_bytes += _size_of(part)
        self._references[part] += 1
        return self._parts[part]


def _size_of(part: bytes) -> int:
    return _OBJECT_BYTES + len(part)


class ResponseStore:
    """One router's stored responses, and its way to those of the other routers."""

    def __init__(
        self, settings: ResponseStoreSettings, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.enabled = settings.enabled
        self._max_bytes = settings.memory_gb * 2**30
        self._idle_s = settings.idle_s
        self._clock = clock
        self._tenants: dict[str, _TenantResponses] = {}
        self._lock = threading.Lock()  # a large response is stored from another thread
        self._ask_routers: AskRouters | None = None
        self._routers = 1
        self._sweep: asyncio.TimerHandle | None = None

    @property
    def size_bytes(self) -> int:
        return sum(held.size_bytes for held in self._tenants.values())

    def share(self, ask_routers: AskRouters, routers: int) -> None:
        """Join the other routers. `ask_routers` returns each one's `answer` to a query."""
        self._ask_routers = ask_routers
        self._routers = routers

    def put(self, tenant: str, id: str, response: StoredResponse) -> bool:
        """Store a response, and return whether it fits.

        Room is made at the cost of the tenant that holds the most, so that no tenant can push out
        the responses of one that holds less.
        """
        if response.overhead_bytes + sum(map(_size_of, response.parts())) > self._max_bytes:
            return False
        with self._lock:
            held = self._tenants.setdefault(tenant, _TenantResponses())
            held.add(id, response, self._clock())
            while self.size_bytes > self._max_bytes:
                largest = max(self._tenants.values(), key=lambda each: each.size_bytes)
                largest.remove(largest.oldest_id)
            return id in held.responses

    async def read(self, tenant: str, ids: Collection[str], with_history: bool = False) -> Found:
        """Return those of the tenant's responses that some router still has."""
        action: Literal["read", "read output"] = "read" if with_history else "read output"
        return await self._find(StoreQuery(action, tenant, tuple(ids)))

    async def delete(self, tenant: str, id: str) -> bool:
        """Delete a response, and return whether there was one."""
        return bool(await self._find(StoreQuery("delete", tenant, (id,))))

    async def delete_all(self, tenant: str) -> None:
        """Delete a tenant's responses at every router."""
        query = StoreQuery("delete all", tenant)
        self.answer(query)
        if self._ask_routers and len(await self._ask_routers(query)) < self._routers:
            raise Unavailable("A router did not confirm the deletion; try again.")

    def answer(self, query: StoreQuery) -> Found:
        """Carry out a query on this router's own responses."""
        with self._lock:
            if query.action == "delete all":
                self._tenants.pop(query.tenant, None)
            if (held := self._tenants.get(query.tenant)) is None:
                return {}
            self._drop_idle(held)
            found = {id: held.use(id, self._clock()) for id in query.ids if id in held.responses}
            if query.action == "delete":
                for id in found:
                    held.remove(id)
        if query.action == "read":
            return found
        return {id: replace(response, history=()) for id, response in found.items()}

    def start_sweeping(self) -> None:
        """Free expired responses once a minute from now on, even if no request comes."""
        if self._sweep is None:
            self._drop_all_idle()

    def _drop_all_idle(self) -> None:
        self._sweep = asyncio.get_running_loop().call_later(_SWEEP_S, self._drop_all_idle)
        with self._lock:
            for held in self._tenants.values():
                self._drop_idle(held)

    def _drop_idle(self, held: _TenantResponses) -> None:
        expired_before = self._clock() - self._idle_s
        while held.responses and held.used_at[held.oldest_id] <= expired_before:
            held.remove(held.oldest_id)

    async def _find(self, query: StoreQuery) -> Found:
        found = self.answer(query)
        missing = tuple(id for id in query.ids if id not in found)
        if not (missing and self.enabled and self._ask_routers):
            return found
        answers = await self._ask_routers(replace(query, ids=missing))
        for answer in answers:
            found |= answer
        if len(answers) < self._routers and not all(id in found for id in missing):
            raise Unavailable("A router that may hold the response did not answer; try again.")
        return found


def store_of(http: HttpRequest) -> ResponseStore:
    """Return the `ResponseStore` of the application that received this request."""
    return http.app.state.responses

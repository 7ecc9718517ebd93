"""The state that every route can reach: the served models, the adapters and the settings."""

import asyncio
import copy
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import UnionType
from typing import Any, Protocol, Self, TypeVar

from starlette.requests import Request as HttpRequest
from starlette.types import ASGIApp, Receive, Scope, Send

from ...configs.api import ApiSettings
from ...workers.common.protocol.errors import InvalidRequest, NotFound, Unavailable
from ..frontend.encoders import PendingEncoder
from ..frontend.lora.registry import AdapterRegistry
from ..frontend.lora.table import Entry
from ..frontend.model import GeneratingModel
from ..frontend.options.validation import shown
from .server.responses import unless_disconnected
from .tenants.metering import usage_of


class ServedModel(Protocol):
    """A generating model or an encoder, which requests select by its name or an alias."""

    @property
    def name(self) -> str: ...

    @property
    def aliases(self) -> tuple[str, ...]: ...


Kind = TypeVar("Kind")

ADMITTED = "prefixserve.admitted"  # the key of a request's admissions in its ASGI scope

_WORKER_INFO_WAIT_S = 0.1


class Admission(Protocol):
    """Lets requests in to a model whose workers may be asleep, or about to be replaced."""

    frontend: Any

    def enter_at_once(self) -> bool:
        """Count a request in, if it need not wait."""

    async def enter(self) -> bool:
        """Wait, and count a request in. Returns False if the model has left the catalog."""

    def leave(self) -> None: ...


class Catalog:
    """The served models, by name and alias.

    A request has its own view, which shows only its tenant's models and follows every change.
    """

    def __init__(self, models: Sequence[ServedModel]) -> None:
        self._all: dict[str, ServedModel] = {}
        self._admissions: dict[str, Admission] = {}  # by served name
        self._created = int(time.time())
        self._allowed: Collection[str] | None = None
        self._http: HttpRequest | None = None
        self.serve(models, {})

    def __contains__(self, name: str) -> bool:
        return name in self._models

    @property
    def names(self) -> list[str]:
        return list(self._models)

    @property
    def _models(self) -> dict[str, ServedModel]:
        if (allowed := self._allowed) is None:
            return self._all
        return {
            name: model
            for name, model in self._all.items()
            if name in allowed or model.name in allowed
        }

    def serve(self, models: Sequence[ServedModel], admissions: Mapping[str, Admission]) -> None:
        """Serve these models from now on. Running requests keep the ones that they have."""
        self._all.clear()
        self._all.update({name: each for each in models for name in (each.name, *each.aliases)})
        self._admissions.clear()
        self._admissions.update(admissions)

    def for_request(self, http: HttpRequest) -> Self:
        """Return the view that a request has."""
        view = object.__new__(type(self))  # several times faster than copy.copy
        allowed = http.scope.get("state", {}).get("models")
        view.__dict__.update(self.__dict__, _http=http, _allowed=allowed)
        return view

    def plus(self, models: Sequence[ServedModel]) -> Self:
        """Return a copy that also has `models`, except for those whose names are taken."""
        extended = copy.copy(self)
        added = {model.name: model for model in models if model.name not in self._all}
        extended._all = self._all | added
        return extended

    def base_of(self, adapter: Entry) -> GeneratingModel | None:
        """Return an adapter's base model, which a tenant with the adapter need not have."""
        base = self._all.get(adapter.model)
        return base if isinstance(base, GeneratingModel) else None

    async def admit(self, name: str) -> Any:
        """Wake the model of this served name if need be, and keep it until the response has ended.

        Returns its front end, or None if it was replaced or removed while the request waited.
        """
        admission = self._admissions.get(name)
        if admission is None or self._http is None:
            return self._all[name]
        admitted = self._http.scope[ADMITTED]

        async def wait() -> bool:
            if entered := await admission.enter():
                admitted.append(admission)
            return entered

        if admission.enter_at_once():
            admitted.append(admission)
        elif not await unless_disconnected(self._http, wait()):
            return None
        return admission.frontend

    def count_use(self, name: str) -> None:
        """Have the tenant's usage in this request counted under a model's name."""
        if self._http and (usage := usage_of(self._http.scope)):
            usage.use(name)

    def find(self, name: str | None, kind: type[Kind], preferred: type = object) -> Kind:
        """Return the model called `name`, which must be an instance of `kind`.

        Without a name, return the first model of that kind. One that is also an instance of
        `preferred` comes before the others.
        """
        model = None if name is None else self._named(name)
        if isinstance(model, kind):
            return model
        fitting = {name: each for name, each in self._models.items() if isinstance(each, kind)}
        if not fitting:
            raise NotFound("This server has no model for this route.", "model")
        if name is None:
            return min(fitting.values(), key=lambda each: not isinstance(each, preferred))
        raise InvalidRequest(
            f"model is {shown(name)}, which does not serve this route; use {', '.join(fitting)}.",
            "model",
        )

    async def encoder(self, name: str | None, kind: type[Kind], preferred: type = object) -> Kind:
        """Return an encoder as `find` does, and admit the request to it.

        An encoder's kind, embedding or reranking, is known only once one of its workers has
        started, so a request without a name may start several.
        """
        while True:
            for candidate in self.names if name is None else [name]:
                model = await self._met(candidate)
                if isinstance(model, kind) and isinstance(model, preferred):
                    break
            if name and isinstance(self._named(name), PendingEncoder):
                continue  # it was replaced meanwhile
            found: Any = self.find(name, kind, preferred)
            if isinstance(admitted := await self.admit(found.name), kind):
                self.count_use(found.name)
                return admitted

    def is_kind(self, name: str | None, kind: type | UnionType) -> bool:
        """Return whether the model called `name`, or every model if it is None, is a `kind`."""
        models = self._models.values() if name is None else [self._models.get(name)]
        return all(isinstance(model, kind) for model in models)

    async def describe(self, name: str) -> dict[str, Any]:
        """Return the model's entry for /v1/models."""
        model = self._named(name)
        fields: dict[str, Any] = {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "prefixserve",
        }
        if not isinstance(model, GeneratingModel):
            fields["max_model_len"] = getattr(model, "max_tokens", None)
            return fields | {"version": getattr(model, "version", None) or None}
        fields |= {"max_model_len": None, "version": None}
        # A model that has no workers must not hold up the listing of the others.
        with suppress(TimeoutError, Unavailable):
            async with asyncio.timeout(_WORKER_INFO_WAIT_S):
                worker_info = await model.generator.worker_info()
            fields["max_model_len"] = worker_info.capacity.context_tokens
            fields["version"] = worker_info.version and worker_info.version.id
        if model.parent:
            fields["parent"] = model.parent
        return fields

    async def describe_all(self) -> list[dict[str, Any]]:
        fixed = self.plus([])  # a model may be unloaded meanwhile
        return await asyncio.gather(*map(fixed.describe, fixed.names))

    async def _met(self, name: str) -> ServedModel | None:
        """Return the model of this name. An encoder of unknown kind is started first."""
        pending = self._models.get(name)
        if isinstance(pending, PendingEncoder) and await self.admit(pending.name):
            met = await pending.resolve()
            self._all.update({each: met for each, model in self._all.items() if model is pending})
        return self._models.get(name)

    def _named(self, name: str) -> ServedModel:
        if name not in self._models:
            served = ", ".join(self._models) or "none"
            raise NotFound(f"The model {shown(name)} does not exist; served: {served}.", "model")
        return self._models[name]


@dataclass(frozen=True, slots=True)
class Context:
    """What the routes of one application share."""

    settings: ApiSettings
    catalog: Catalog
    adapters: AdapterRegistry

    async def with_adapters(self, name: str | None = None) -> Catalog:
        """Return the catalog plus the adapter called `name`, or else plus every adapter."""
        entry = await self.adapters.find(name) if name else None
        entries = [entry] if entry else await self.adapters.entries()
        return self.catalog.plus(
            [
                base.with_adapter(entry.adapter)
                for entry in entries
                if (base := self.catalog.base_of(entry))
            ]
        )

    async def generating_model(self, name: str | None) -> GeneratingModel:
        """Return the base model or adapter called `name`, or by default the first base model.

        The request is admitted to it, which wakes it if it is asleep.
        """
        while True:
            is_base = name is None or name in self.catalog
            catalog = self.catalog if is_base else await self.with_adapters(name)
            found = catalog.find(name, GeneratingModel)
            if base := await catalog.admit(found.parent or found.name):
                catalog.count_use(found.name)
                if found.adapter and found.adapter.own_tokenizer:
                    base = await asyncio.to_thread(base.with_tokenizer_of, found.adapter)
                return base.with_adapter(found.adapter) if found.adapter else base


class LeaveModels:
    """Middleware that counts a request out of its models, however its response ends."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        admitted: list[Admission] = []
        scope[ADMITTED] = admitted
        try:
            await self._app(scope, receive, send)
        finally:
            for admission in admitted:
                admission.leave()


def context_of(http: HttpRequest) -> Context:
    """Return the application's `Context`, as this request sees it."""
    shared = http.app.state.context
    return Context(shared.settings, shared.catalog.for_request(http), shared.adapters)

"""What every route can reach: the models by name, and the settings."""

import asyncio
import copy
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import UnionType
from typing import Any, Protocol, Self, TypeVar

from starlette.requests import Request as HttpRequest

from ...configs.api import ApiSettings
from ...workers.common.protocol.errors import InvalidRequest, NotFound, Unavailable
from ..frontend.encoders import UnmetEncoder
from ..frontend.lora.registry import AdapterRegistry
from ..frontend.model import GeneratingModel
from ..frontend.options.validation import shown


class Served(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def aliases(self) -> tuple[str, ...]: ...


Kind = TypeVar("Kind")

_WORKER_INFO_WAIT_S = 0.1


class Catalog:
    def __init__(self, models: Sequence[Served]) -> None:
        self._models = {name: each for each in models for name in (each.name, *each.aliases)}
        self._created = int(time.time())

    def __contains__(self, name: str) -> bool:
        return name in self._models

    @property
    def names(self) -> list[str]:
        return list(self._models)

    def plus(self, models: Sequence[Served]) -> Self:
        more = copy.copy(self)
        more._models = self._models | {each.name: each for each in models if each.name not in self}
        return more

    def replace(self, model: Served) -> None:
        """Serve `model` in place of the one of its name. Requests that have begun keep theirs."""
        self._models |= dict.fromkeys((model.name, *model.aliases), model)

    def find(self, name: str | None, kind: type[Kind], preferred: type = object) -> Kind:
        """The model of this name, or with no name the first of this kind, or of a `preferred`."""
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
        """As `find`, after waiting for any encoder that it might give."""
        for model in self._models.values() if name is None else [self._named(name)]:
            if isinstance(model, UnmetEncoder):
                model = await model.meet()
                self.replace(model)
            if isinstance(model, kind) and isinstance(model, preferred):
                break
        return self.find(name, kind, preferred)

    def means(self, name: str | None, kind: type | UnionType) -> bool:
        """Whether the model of this name, or with no name every model, is of this kind."""
        models = self._models.values() if name is None else [self._models.get(name)]
        return all(isinstance(model, kind) for model in models)

    async def describe(self, name: str) -> dict[str, Any]:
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
        with suppress(TimeoutError, Unavailable):  # one model without workers hides no other
            async with asyncio.timeout(_WORKER_INFO_WAIT_S):
                worker_info = await model.generator.worker_info()
            fields["max_model_len"] = worker_info.capacity.context_tokens
            fields["version"] = worker_info.version and worker_info.version.id
        return fields | ({"parent": model.parent} if model.parent else {})

    async def describe_all(self) -> list[dict[str, Any]]:
        return [await self.describe(name) for name in self._models]

    def _named(self, name: str) -> Served:
        if name not in self._models:
            served = ", ".join(self._models)
            raise NotFound(f"The model {shown(name)} does not exist; served: {served}.", "model")
        return self._models[name]


@dataclass(frozen=True, slots=True)
class Context:
    settings: ApiSettings
    catalog: Catalog
    adapters: AdapterRegistry

    async def with_adapters(self, name: str | None = None) -> Catalog:
        """The models, and the adapter of this name if there is one, or else every adapter."""
        entry = await self.adapters.find(name) if name else None
        entries = [entry] if entry else await self.adapters.entries()
        return self.catalog.plus(
            [self.catalog.find(model, GeneratingModel).under(adapter) for model, adapter in entries]
        )

    async def generating_model(self, name: str | None) -> GeneratingModel:
        is_base = name is None or name in self.catalog
        catalog = self.catalog if is_base else await self.with_adapters(name)
        return catalog.find(name, GeneratingModel)


def context_of(http: HttpRequest) -> Context:
    return http.app.state.context

"""The state that every route can reach: the served models, the adapters and the settings."""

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
from ..frontend.encoders import PendingEncoder
from ..frontend.lora.registry import AdapterRegistry
from ..frontend.model import GeneratingModel
from ..frontend.options.validation import shown


class ServedModel(Protocol):
    """A generating model or an encoder, which requests select by its name or an alias."""

    @property
    def name(self) -> str: ...

    @property
    def aliases(self) -> tuple[str, ...]: ...


Kind = TypeVar("Kind")

_WORKER_INFO_WAIT_S = 0.1


class Catalog:
    """The served models, by name and alias."""

    def __init__(self, models: Sequence[ServedModel]) -> None:
        self._models = {name: each for each in models for name in (each.name, *each.aliases)}
        self._created = int(time.time())

    def __contains__(self, name: str) -> bool:
        return name in self._models

    @property
    def names(self) -> list[str]:
        return list(self._models)

    def plus(self, models: Sequence[ServedModel]) -> Self:
        """Return a copy that also has `models`, except for those whose names are taken."""
        extended = copy.copy(self)
        added = {model.name: model for model in models if model.name not in self}
        extended._models = self._models | added
        return extended

    def replace(self, model: ServedModel) -> None:
        """Serve `model` instead of the one with its name. Running requests keep the old one."""
        self._models |= dict.fromkeys((model.name, *model.aliases), model)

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
        """Return an encoder as `find` does, after waiting for the candidates to report in.

        An encoder's kind, embedding or reranking, is known only once one of its workers has
        started.
        """
        candidates = self._models.values() if name is None else [self._named(name)]
        for model in candidates:
            if isinstance(model, PendingEncoder):
                model = await model.resolve()
                self.replace(model)
            if isinstance(model, kind) and isinstance(model, preferred):
                break
        return self.find(name, kind, preferred)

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
        return [await self.describe(name) for name in self._models]

    def _named(self, name: str) -> ServedModel:
        if name not in self._models:
            served = ", ".join(self._models)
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
                self.catalog.find(model, GeneratingModel).with_adapter(adapter)
                for model, adapter in entries
            ]
        )

    async def generating_model(self, name: str | None) -> GeneratingModel:
        """Return the base model or adapter called `name`, or by default the first base model."""
        is_base = name is None or name in self.catalog
        catalog = self.catalog if is_base else await self.with_adapters(name)
        return catalog.find(name, GeneratingModel)


def context_of(http: HttpRequest) -> Context:
    """Return the `Context` of the application that received this request."""
    return http.app.state.context

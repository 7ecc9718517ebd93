"""What every route can reach."""

from dataclasses import dataclass

from starlette.requests import Request as HttpRequest

from ...configs.api import ApiSettings
from ..frontend.adapters import AdapterRegistry
from .catalog import Catalog
from .operations import Operations


@dataclass(frozen=True, slots=True)
class Context:
    settings: ApiSettings
    catalog: Catalog
    operations: Operations
    adapters: AdapterRegistry


def context_of(http: HttpRequest) -> Context:
    return http.app.state.context

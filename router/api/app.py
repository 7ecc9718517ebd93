"""The application: its routes, and the key that each needs."""

from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from fastapi import APIRouter, Depends, FastAPI
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import ASGIApp

from ...configs.api import ApiSettings
from ..frontend.lora.registry import AdapterRegistry
from .admin import probes
from .admin import routes as admin
from .admin.operations import Operations
from .admin.pages import add_pages
from .anthropic import errors as anthropic_errors
from .anthropic import messages
from .context import Catalog, Context, Served
from .errors import ErrorBody, Forbidden, handle_errors
from .openai import chat, completions, models, tokenize
from .openai.errors import ERRORS, error_body
from .openai.pooling import embeddings, rerank, score
from .openai.responses import route as responses
from .openapi import Documented
from .server.origins import Ingress, OriginGuard
from .server.request_ids import RequestIdMiddleware
from .server.responses import json_response
from .server.uploads import UploadBudget
from .tenants.auth import AdminKey, ApiKey, as_anyone
from .tenants.metering import Metering
from .tenants.registry import Tenants

if TYPE_CHECKING:
    from .server.tracing import Tracer

ROUTERS = [
    each.router
    for each in (
        chat,
        completions,
        responses,
        messages,
        embeddings,
        rerank,
        score,
        tokenize,
        models,
    )
]
ADMIN_ROUTERS = [admin.router]


class Application(Documented):
    metered = False
    checks_host = False
    tracer: "Tracer | None" = None

    def __init__(
        self, settings: ApiSettings, served: Sequence[Served], registry: AdapterRegistry | None
    ) -> None:
        about = {"title": "prefixserve", "version": version("prefixserve"), "responses": ERRORS}
        super().__init__(**about, docs_url=None, redoc_url=None)  # type: ignore[arg-type]
        self.state.context = Context(settings, Catalog(served), registry or AdapterRegistry({}))

    def build_middleware_stack(self) -> ASGIApp:
        """Outermost, since added middleware never sees the response to an unexpected failure."""
        stack = super().build_middleware_stack()
        stack = Metering(stack) if self.metered else stack
        stack = OriginGuard(stack, self.state.context.settings, self.checks_host, self._refuse)
        return RequestIdMiddleware(stack, self.tracer)

    def _refuse(self, http: HttpRequest, error: Forbidden) -> Response:
        if operations := getattr(self.state, "operations", None):  # a local application has none
            operations.refused(error.status)
        return json_response(_error_body_for(http)(error), status=error.status)

    def add_routers(self, routers: Sequence[APIRouter], guard: Callable[..., Any]) -> None:
        for router in routers:
            self.include_router(router, dependencies=[Depends(guard)])


def create_app(
    settings: ApiSettings,
    served: Sequence[Served],
    operations: Operations,
    registry: AdapterRegistry | None = None,
    tenants: Tenants | None = None,
    tracer: "Tracer | None" = None,
    ingress: Ingress | None = None,
) -> FastAPI:
    app, tenants = Application(settings, served, registry), tenants or Tenants(settings.access)
    ingress = ingress or Ingress()
    app.metered = tenants.keyring.keys.required
    app.checks_host = ingress.is_loopback and not app.metered
    app.tracer = tracer
    app.state.operations = operations
    app.state.keyring = tenants.keyring
    handle_errors(app, _error_body_for, operations.refused)
    app.add_middleware(UploadBudget, limits=settings.limits)
    app.add_routers(ROUTERS, ApiKey(tenants))
    app.add_routers(ADMIN_ROUTERS, AdminKey(tenants, ingress, settings.access.open_admin_routes))
    app.include_router(probes.router)
    add_pages(app, names_models=not app.metered)
    return app


def create_local_app(
    settings: ApiSettings, served: Served, registry: AdapterRegistry | None = None
) -> FastAPI:
    """For a caller in this process: no keys, and none of the operator's routes."""
    app = Application(settings, [served], registry)
    handle_errors(app, _error_body_for, lambda _: None)
    app.add_routers(ROUTERS, as_anyone)
    return app


def _error_body_for(http: HttpRequest) -> ErrorBody:
    is_anthropic = messages.PATH in http.scope["path"] or "anthropic-version" in http.headers
    return anthropic_errors.error_body if is_anthropic else error_body

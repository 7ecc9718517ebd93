"""Builds the FastAPI application from its routes, middleware and key checks."""

from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from fastapi import APIRouter, Depends, FastAPI
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import ASGIApp

from ...configs.api import ApiSettings
from ..frontend.lora.registry import AdapterRegistry
from .admin import models as model_table
from .admin import probes, routes
from .admin.operations import Operations
from .admin.pages import add_pages
from .anthropic import errors as anthropic_errors
from .anthropic import messages
from .context import Catalog, Context, LeaveModels, ServedModel
from .errors import ErrorBody, Forbidden, handle_errors
from .openai import chat, completions, models, tokenize
from .openai.errors import ERRORS, error_body
from .openai.pooling import classify, embeddings, pool, rerank, score
from .openai.responses import route as responses
from .openai.responses.store import ResponseStore
from .openapi import DocumentedApp
from .server.origins import Ingress, OriginGuard
from .server.request_ids import RequestIdMiddleware
from .server.responses import json_response
from .server.uploads import UploadBudget
from .tenants.auth import AdminKey, ApiKey, as_anyone
from .tenants.metering import Metering
from .tenants.registry import Tenants
from .training import control, generate, weights

if TYPE_CHECKING:
    from .server.tracing import Tracer

ROUTERS = [
    chat.router,
    completions.router,
    responses.router,
    messages.router,
    embeddings.router,
    rerank.router,
    score.router,
    classify.router,
    pool.router,
    tokenize.router,
    models.router,
    generate.router,
]
ADMIN_ROUTERS = [model_table.router, routes.router, control.router, weights.router]


class Application(DocumentedApp):
    """The FastAPI application, wrapped in the middleware that every response must pass."""

    metered = False  # whether the server has API keys, and so counts each tenant's usage
    checks_host = False  # whether a foreign Host header is refused
    tracer: "Tracer | None" = None

    def __init__(
        self, settings: ApiSettings, served: Sequence[ServedModel], registry: AdapterRegistry | None
    ) -> None:
        super().__init__(
            title="prefixserve",
            version=version("prefixserve"),
            responses=ERRORS,
            docs_url=None,
            redoc_url=None,
        )
        self.state.context = Context(settings, Catalog(served), registry or AdapterRegistry({}))
        self.state.responses = ResponseStore(settings.stored_responses)

    def build_middleware_stack(self) -> ASGIApp:
        """Wrap FastAPI's whole stack in our middleware.

        Middleware from `add_middleware` would never see the response to an unexpected failure.
        """
        stack: ASGIApp = LeaveModels(super().build_middleware_stack())
        if self.metered:
            stack = Metering(stack)
        stack = OriginGuard(stack, self.state.context.settings, self.checks_host, self._refuse)
        return RequestIdMiddleware(stack, self.tracer)

    def _refuse(self, http: HttpRequest, error: Forbidden) -> Response:
        if operations := getattr(self.state, "operations", None):  # a local application has none
            operations.refused(error.status)
        return json_response(_error_body_for(http)(error), status=error.status)

    def add_routers(self, routers: Sequence[APIRouter], guard: Callable[..., Any]) -> None:
        """Add routes that run the dependency `guard`, such as a key check, before each request."""
        for router in routers:
            self.include_router(router, dependencies=[Depends(guard)])


def create_app(
    settings: ApiSettings,
    served: Sequence[ServedModel],
    operations: Operations,
    registry: AdapterRegistry | None = None,
    tenants: Tenants | None = None,
    tracer: "Tracer | None" = None,
    ingress: Ingress | None = None,
) -> FastAPI:
    """Build a router's application, with the inference routes, admin routes and probes."""
    app = Application(settings, served, registry)
    tenants = tenants or Tenants(settings.access)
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
    settings: ApiSettings, served: ServedModel, registry: AdapterRegistry | None = None
) -> FastAPI:
    """Build an application for a caller in this process, without keys or admin routes."""
    app = Application(settings, [served], registry)
    handle_errors(app, _error_body_for, lambda _: None)
    app.add_routers(ROUTERS, as_anyone)
    return app


def _error_body_for(http: HttpRequest) -> ErrorBody:
    """Choose between Anthropic's and OpenAI's error format for this request."""
    is_anthropic = messages.PATH in http.scope["path"] or "anthropic-version" in http.headers
    return anthropic_errors.error_body if is_anthropic else error_body

"""The application: its routes, and the key that each needs."""

from collections.abc import Sequence
from importlib.metadata import version

from fastapi import Depends, FastAPI
from starlette.requests import Request as HttpRequest
from starlette.types import ASGIApp

from ...configs.api import ApiSettings
from ..frontend.adapters import AdapterRegistry
from . import admin, probes
from .access import AdminKey, ApiKey
from .anthropic import errors as anthropic_errors
from .anthropic import messages
from .context import Catalog, Context, Served
from .errors import ErrorBody, handle_errors
from .headers import Headers
from .openai import chat, completions, embeddings, models, rerank, tokenize
from .openai.errors import ERRORS, error_body
from .openai.responses import route as responses
from .openapi import Documented
from .operations import Operations
from .tenants.metering import Metering
from .tenants.registry import Tenants

ROUTERS = [
    each.router
    for each in (chat, completions, responses, messages, embeddings, rerank, tokenize, models)
]
ADMIN_ROUTERS = [admin.router]


class Application(Documented):
    def build_middleware_stack(self) -> ASGIApp:
        """Outermost, since added middleware never sees the response to an unexpected failure."""
        stack = super().build_middleware_stack()
        return Headers(
            Metering(stack) if self.state.metered else stack, self.state.context.settings
        )


def create_app(
    settings: ApiSettings,
    served: Sequence[Served],
    operations: Operations,
    registry: AdapterRegistry | None = None,
    tenants: Tenants | None = None,
) -> FastAPI:
    app = Application(
        title="prefixserve", version=version("prefixserve"), responses=ERRORS, redoc_url=None
    )
    app.state.context = Context(
        settings, Catalog(served), operations, registry or AdapterRegistry({})
    )
    tenants = tenants or Tenants(settings.access)
    app.state.metered = tenants.keyring.keys.required
    handle_errors(app, _error_body_for)
    for routers, guard in (ROUTERS, ApiKey), (ADMIN_ROUTERS, AdminKey):
        dependencies = [Depends(guard(tenants))]
        for router in routers:
            app.include_router(router, dependencies=dependencies)
    app.include_router(probes.router)
    return app


def _error_body_for(http: HttpRequest) -> ErrorBody:
    is_anthropic = messages.PATH in http.scope["path"] or "anthropic-version" in http.headers
    return anthropic_errors.error_body if is_anthropic else error_body

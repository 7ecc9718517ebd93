"""The application: its routes, and the key that each needs."""

from collections.abc import Sequence
from importlib.metadata import version

from fastapi import Depends, FastAPI

from ...configs.api import ApiSettings
from ..frontend.adapters import AdapterRegistry
from . import admin, probes
from .access import AdminKey, ApiKey
from .context import Catalog, Context, Served
from .errors import handle_errors
from .openai import chat, completions, embeddings, models, rerank, tokenize
from .openai.errors import ERRORS, error_body
from .openapi import Application
from .operations import Operations

ROUTERS = [each.router for each in (chat, completions, embeddings, rerank, tokenize, models)]
ADMIN_ROUTERS = [admin.router]


def create_app(
    settings: ApiSettings,
    served: Sequence[Served],
    operations: Operations,
    registry: AdapterRegistry | None = None,
) -> FastAPI:
    app = Application(
        title="prefixserve", version=version("prefixserve"), responses=ERRORS, redoc_url=None
    )
    app.state.context = Context(
        settings, Catalog(served), operations, registry or AdapterRegistry({})
    )
    handle_errors(app, error_body)
    for routers, guard in (ROUTERS, ApiKey), (ADMIN_ROUTERS, AdminKey):
        dependencies = [Depends(guard(settings.access))]
        for router in routers:
            app.include_router(router, dependencies=dependencies)
    app.include_router(probes.router)
    return app

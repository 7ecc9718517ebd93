"""The application: its routes, and the key that each needs."""

from collections.abc import Sequence
from importlib.metadata import version

from fastapi import Depends, FastAPI

from ...configs.api import ApiSettings
from ..frontend.adapters import AdapterRegistry
from . import adapters, chat, completions, encoders, status, tokens
from .access import AdminKey, ApiKey
from .catalog import Catalog, Served
from .context import Context
from .errors import handle_errors
from .openapi import ERRORS, Application
from .operations import Operations

ROUTERS = [chat.router, completions.router, encoders.router, tokens.router, status.router]
ADMIN_ROUTERS = [status.admin, adapters.admin]


def create_app(
    settings: ApiSettings,
    models: Sequence[Served],
    operations: Operations,
    registry: AdapterRegistry | None = None,
) -> FastAPI:
    app = Application(
        title="prefixserve", version=version("prefixserve"), responses=ERRORS, redoc_url=None
    )
    app.state.context = Context(
        settings, Catalog(models), operations, registry or AdapterRegistry({})
    )
    handle_errors(app)
    for routers, guard in (ROUTERS, ApiKey), (ADMIN_ROUTERS, AdminKey):
        dependencies = [Depends(guard(settings.access))]
        for router in routers:
            app.include_router(router, dependencies=dependencies)
    app.include_router(status.probes)
    return app

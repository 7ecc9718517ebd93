"""The interface through which the operator's routes reach the router that hosts them."""

from collections.abc import Collection
from typing import Any, Protocol

from starlette.requests import Request as HttpRequest


class Operations(Protocol):
    """What the probes and admin routes ask of the router."""

    async def ready(self) -> bool:
        """Return whether any worker can take requests."""

    async def workers(self) -> list[dict[str, Any]]:
        """Return the /workers entry of each generating worker."""

    async def encoders(self) -> list[dict[str, Any]]:
        """Return the /workers entry of each encoder."""

    async def reset_cache(self, model: str | None, tenant: str | None) -> list[str]:
        """Empty the prefix cache, and return the ids of the workers once they have done so.

        A `model` or `tenant` of None stands for all of them.
        """

    async def metrics(self, with_tenants: bool, models: Collection[str] | None) -> bytes:
        """Return the metrics page of these models, or of all, in Prometheus's text format."""

    async def is_model_name(self, name: str) -> bool:
        """Return whether a model has this name or alias, or will once it has loaded."""

    def refused(self, status: int) -> None:
        """Count a request that got a 4xx before it reached a `Generator`."""


def operations_of(http: HttpRequest) -> Operations:
    """Return the `Operations` of the application that received this request."""
    return http.app.state.operations

"""What the operator's routes need of the deployment that hosts the application."""

from typing import Any, Protocol

from starlette.requests import Request as HttpRequest


class Operations(Protocol):
    async def ready(self) -> bool: ...

    async def workers(self) -> list[dict[str, Any]]: ...

    async def encoders(self) -> list[dict[str, Any]]: ...

    async def reset_cache(self, model: str | None, tenant: str | None) -> list[str]:
        """None stands for all. Returns the ids of the workers, once they have emptied it."""

    async def metrics(self, with_tenants: bool) -> bytes:
        """In Prometheus's text format."""

    def refused(self, status: int) -> None:
        """Count a request that got a 4xx before it reached a `Generator`."""


def operations_of(http: HttpRequest) -> Operations:
    return http.app.state.operations

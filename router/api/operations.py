"""What the operator's routes need of the deployment that hosts the application."""

from typing import Any, Protocol


class Operations(Protocol):
    async def ready(self) -> bool: ...

    async def workers(self) -> list[dict[str, Any]]: ...

    async def encoders(self) -> list[dict[str, Any]]: ...

    async def metrics(self) -> bytes:
        """In Prometheus's text format."""

    def refused(self, status: int) -> None:
        """Count a request that got a 4xx before it reached a `Generator`."""

"""Where a job's requests go: to a running server, or to the same API in this process."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from typing import TYPE_CHECKING

import httpx

from ...configs.encoder import EncoderSettings
from ...configs.settings import ModelSettings, Settings
from .job import NoModel
from .plan import ModelGroup

if TYPE_CHECKING:
    from fastapi import FastAPI

_CONNECT_S = 10


def server(url: str, api_key: str | None, _: ModelGroup) -> httpx.AsyncClient:
    """Return a client of a running server. It is the same for every group of lines."""
    headers = {"content-type": "application/json"}
    return httpx.AsyncClient(
        base_url=url.rstrip("/").removesuffix("/v1"),
        headers=headers | ({"authorization": f"Bearer {api_key}"} if api_key else {}),
        timeout=httpx.Timeout(None, connect=_CONNECT_S),
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=None),
    )


@asynccontextmanager
async def in_process(
    settings_for: Callable[[str], Settings], group: ModelGroup
) -> AsyncIterator[httpx.AsyncClient]:
    """Load only the group's model, and yield a client of an application that serves it.

    `settings_for` takes the model's name, and may raise `NoModel`.
    """
    from ...router.api.app import create_local_app
    from ...router.frontend.lora.registry import AdapterRegistry
    from ..llm.encoding import LocalEncoder
    from ..llm.generating import LocalModel

    settings = settings_for(group.model)
    model = _chosen(settings, group)
    if isinstance(model, ModelSettings):
        adapters = AdapterRegistry({model.name: model.lora})
        with closing(LocalModel(model, seed=None)) as generating:
            async with _client(
                create_local_app(settings.api, generating.front, adapters)
            ) as client:
                yield client
    else:
        with closing(LocalEncoder(model)) as encoding:
            async with _client(create_local_app(settings.api, encoding.front)) as client:
                yield client


def _client(app: "FastAPI") -> httpx.AsyncClient:
    transport = httpx.ASGITransport(app, raise_app_exceptions=False)
    return httpx.AsyncClient(transport=transport, base_url="http://localhost", timeout=None)


def _chosen(settings: Settings, group: ModelGroup) -> ModelSettings | EncoderSettings:
    """Return the settings of the model that the group names, or of the first of its kind."""
    fitting: dict[str, ModelSettings | EncoderSettings] = {}
    candidates = settings.encoders if group.encodes else settings.models
    for candidate in candidates:
        adapters = candidate.lora.adapters if isinstance(candidate, ModelSettings) else ()
        fitting |= dict.fromkeys([candidate.name, *candidate.aliases, *adapters], candidate)
    if model := fitting.get(group.model or next(iter(fitting), "")):
        return model
    served = ", ".join(fitting) or "none"
    raise NoModel(f"The model {group.model!r} does not serve this url; those that do: {served}.")

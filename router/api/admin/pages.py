"""The home page and the API reference. Neither loads anything from another server."""

from importlib.resources import files

from fastapi import APIRouter, FastAPI
from fastapi.openapi.docs import get_swagger_ui_html
from starlette.requests import Request as HttpRequest
from starlette.responses import PlainTextResponse, Response
from starlette.staticfiles import StaticFiles

from ..context import context_of

_ASSETS = "/docs/assets"
_LINKS = {
    "OpenAI's API": "v1",
    "Anthropic's API": "v1/messages",
    "Models": "v1/models",
    "Reference": "docs",
    "Metrics": "metrics",
}

router = APIRouter(include_in_schema=False)


def add_pages(app: FastAPI, names_models: bool) -> None:
    """Add both pages. The home page lists the served models only if `names_models` is set."""
    app.state.names_models = names_models
    app.include_router(router)
    app.mount(_ASSETS, StaticFiles(directory=str(files("fastapi_offline") / "static")))


@router.api_route("/", methods=["GET", "HEAD"])
async def home(http: HttpRequest) -> Response:
    names = ", ".join(context_of(http).catalog.names)
    served = names if http.app.state.names_models else "those who have an API key"
    lines = [f"prefixserve {http.app.version} serves {served}.", ""]
    lines += [f"{title:<17}{http.base_url}{path}" for title, path in _LINKS.items()]
    return PlainTextResponse("\n".join(lines) + "\n")


@router.get("/docs")
async def reference(http: HttpRequest) -> Response:
    root = http.scope.get("root_path", "").rstrip("/")
    return get_swagger_ui_html(
        openapi_url=f"{root}/openapi.json",
        title="prefixserve",
        swagger_js_url=f"{root}{_ASSETS}/swagger-ui-bundle.js",
        swagger_css_url=f"{root}{_ASSETS}/swagger-ui.css",
        swagger_favicon_url=f"{root}{_ASSETS}/favicon.png",
        swagger_ui_parameters={"validatorUrl": None},
    )

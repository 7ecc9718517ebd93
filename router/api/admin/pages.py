"""The pages for a person: what is served, and the API's reference. Neither needs the network."""

from importlib.resources import files

from fastapi import APIRouter, FastAPI
from fastapi.openapi.docs import get_swagger_ui_html
from starlette.requests import Request as HttpRequest
from starlette.responses import PlainTextResponse, Response
from starlette.staticfiles import StaticFiles

from ..context import context_of

_ASSETS = "/docs/assets"
_PLACES = {
    "OpenAI's API": "v1",
    "Anthropic's API": "v1/messages",
    "Models": "v1/models",
    "Reference": "docs",
    "Metrics": "metrics",
}

router = APIRouter(include_in_schema=False)


def add_pages(app: FastAPI, names_models: bool) -> None:
    app.state.names_models = names_models
    app.include_router(router)
    app.mount(_ASSETS, StaticFiles(directory=str(files("fastapi_offline") / "static")))


@router.api_route("/", methods=["GET", "HEAD"])
async def home(http: HttpRequest) -> Response:
    names = ", ".join(context_of(http).catalog.names)
    served = names if http.app.state.names_models else "those who have an API key"
    lines = [f"prefixserve {http.app.version} serves {served}.", ""]
    lines += [f"{title:<17}{http.base_url}{path}" for title, path in _PLACES.items()]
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

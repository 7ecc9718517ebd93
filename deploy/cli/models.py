"""`prefixserve models`: lists, loads and unloads the models of a running server."""

from pathlib import Path
from typing import Annotated, Any

import httpx
import typer
import yaml
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ...configs.access import ADMIN_KEY_VARIABLE
from ..terminal import inert, show
from .client import DEFAULT_URL, Failure, Url

AdminKey = Annotated[
    str | None,
    typer.Option(envvar=ADMIN_KEY_VARIABLE, help="The admin key, if the server has one."),
]
_COLUMNS = ("id", "kind", "state", "workers", "version", "memory_gb", "model", "error")

models = typer.Typer(help="List, load and unload the models of a running server.")


@models.callback(invoke_without_command=True)
def _list_by_default(
    context: typer.Context, url: Url = DEFAULT_URL, admin_key: AdminKey = None
) -> None:
    if context.invoked_subcommand is None:
        list_models(url, admin_key)
    else:  # options before the subcommand count for it too
        context.default_map = {context.invoked_subcommand: {"url": url, "admin_key": admin_key}}


@models.command("list")
def list_models(url: Url = DEFAULT_URL, admin_key: AdminKey = None) -> None:
    """List the models, each with its state and version."""
    rows = _call(url, admin_key, "/models")["data"]
    columns = [name for name in _COLUMNS if any(row[name] is not None for row in rows)]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        cells = ("-" if row[name] is None else inert(str(row[name])) for name in columns)
        table.add_row(*map(Text, cells))
    console = Console()
    if not console.is_terminal:
        console.width = 10_000  # a script gets each model on one line
    console.print(table if rows else "The server has no models.")


@models.command()
def load(
    model: Annotated[str, typer.Argument(help="A hub name, a folder, a GGUF file or REPO:TYPE.")],
    settings: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY=VALUE]...",
            help="Keys of the model's config entry, such as served_model_name=chat or "
            "speculation.drafter=none.",
        ),
    ] = None,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    """Add a model, or replace the one of its served name, and wait until it serves."""
    body: dict[str, Any] = {"model": model}
    if Path(model).exists():  # the server has another working directory
        body = {"model": str(Path(model).absolute()), "served_model_name": model}
    for assignment in settings or ():
        _assign(body, assignment)
    loaded = _call(url, admin_key, "/models/load", body)
    show(inert(f"Loaded {loaded['id']}, version {loaded['version']}."))


@models.command()
def unload(
    name: Annotated[str, typer.Argument(help="The model's served name.")],
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    """Remove a model. Its running requests finish."""
    _call(url, admin_key, "/models/unload", {"model": name})
    show(inert(f"Unloaded {name}."))


def _assign(body: dict[str, Any], assignment: str) -> None:
    key, equals, text = assignment.partition("=")
    *sections, name = key.split(".")
    for section in sections:
        body = body.setdefault(section, {})
        if not isinstance(body, dict):
            raise typer.BadParameter(f"{section} has a value, so {key} cannot be set")
    if not equals:
        raise typer.BadParameter(f"{assignment!r} is not of the form KEY=VALUE")
    try:
        value = yaml.safe_load(text)
    except yaml.YAMLError:
        value = text
    is_json = value is None or isinstance(value, bool | int | float | list | dict)
    body[name] = value if is_json or isinstance(value, str) else text


def _call(url: str, key: str | None, route: str, body: dict[str, Any] | None = None) -> Any:
    """Return the server's answer, or print its refusal and exit."""
    try:
        response = httpx.request(
            "GET" if body is None else "POST",
            url.rstrip("/").removesuffix("/v1") + route,
            json=body,
            headers={"authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(None, connect=10),
        )
        if response.is_success:
            return response.json()
        failure = Failure(response.json()["error"]["message"])
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        failure = Failure(f"No answer from {url} ({error}). Is `prefixserve serve` running?")
    except (ValueError, LookupError, TypeError):
        failure = Failure(f"{url} did not answer {route} as prefixserve does.")
    failure.report()
    raise typer.Exit(1)

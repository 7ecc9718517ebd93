"""The `prefixserve` command. Heavy imports wait inside the commands, so `--help` is quick."""

import os
import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from ..simulator.command import simulate
from .check import check_model
from .client import chat, generate
from .config import load
from .isolation import LEAN_RAY, isolated_environment
from .top import show_fleet

app = typer.Typer(
    help="An LLM inference server that computes each prefix once.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
def serve(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL] [KEY=VALUE]...",
            help="A hub name or folder in place of the config's first model, and settings such as "
            "workers=1 or speculation.drafter=none.",
            show_default=False,
        ),
    ] = None,
    config: Annotated[
        Path | None, typer.Option("--config", "-c", help="In place of the built-in config.")
    ] = None,
    host: Annotated[str | None, typer.Option(help="By default 127.0.0.1.")] = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="By default 8000.")] = None,
) -> None:
    """Serve models on this machine, until Ctrl-C or SIGTERM."""
    overrides = list(arguments or ())
    model = overrides.pop(0) if overrides and not re.match(r"[\w.-]+=", overrides[0]) else None
    overrides += [f"{key}={value}" for key, value in (("host", host), ("port", port)) if value]
    try:
        serve_config, settings = load(config, model, overrides)
        with TemporaryDirectory(prefix="prefixserve-") as home:
            environment = isolated_environment(Path(home))
            ray_home = environment.pop("HOME")
            os.environ.update(LEAN_RAY | os.environ | environment)
            from .launch import run

            run(serve_config, settings, ray_home)
    except (ValueError, OSError) as error:
        typer.echo(f"prefixserve: error: {error}", err=True)
        raise typer.Exit(1) from None


app.command("check")(check_model)
app.command("top")(show_fleet)
for command in (generate, chat, simulate):
    app.command()(command)


def main() -> None:
    app()

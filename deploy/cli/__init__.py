"""The `prefixserve` command. Heavy imports wait inside the commands, so `--help` is quick."""

import logging
import sys
import traceback
from importlib.metadata import version
from typing import Annotated

import typer

from ..simulator.command import simulate
from ..terminal import InertLogRecord, inert
from .batch import run_batch
from .check import check_model
from .client import chat, generate
from .flag_command import FlagCommand
from .models import models
from .selftest import selftest
from .serve import serve
from .top import show_fleet

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(version("prefixserve"))
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """An LLM inference server that computes each prefix once."""


app.command(cls=FlagCommand)(serve)
app.command("run-batch", cls=FlagCommand)(run_batch)
app.command("check", cls=FlagCommand)(check_model)
app.command("top")(show_fleet)
app.add_typer(models, name="models")
for command in (generate, chat, simulate, selftest):
    app.command()(command)


def main() -> None:
    """Run the command line, with all log output made safe for a terminal."""
    logging.setLogRecordFactory(InertLogRecord)
    try:
        app()
    except Exception:  # its message may quote a model's or a server's text
        sys.exit(inert(traceback.format_exc()))

"""`prefixserve run-batch`: answers a file of requests, in this process or through a server."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from ...configs.settings import Settings
from .client import ApiKey
from .console import say
from .serve import read_arguments
from .startup.preparation import configure

_DEFAULT_CONCURRENCY = 64


def run_batch(
    source: Annotated[
        Path,
        typer.Option("--input-file", "-i", help="The file of requests, in OpenAI's batch format."),
    ],
    target: Annotated[
        Path,
        typer.Option(
            "--output-file", "-o", help="The file of answers. If it exists, the job resumes."
        ),
    ],
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL] [KEY=VALUE]... [FLAG]...",
            help="The model and its settings, as for `serve`. Without MODEL or --config, each "
            "line's own model is loaded.",
            show_default=False,
        ),
    ] = None,
    config: Annotated[
        Path | None, typer.Option("--config", "-c", help="A config file, as for `serve`.")
    ] = None,
    url: Annotated[str | None, typer.Option(help="Use this server, and load no model.")] = None,
    api_key: ApiKey = None,
    concurrency: Annotated[
        int, typer.Option(min=1, help="How many requests run at a time.")
    ] = _DEFAULT_CONCURRENCY,
) -> None:
    """Answer a file of requests, in the order that shares their prefixes."""
    from ..batch import endpoints
    from ..batch.job import Connect, run_job

    try:
        connect: Connect
        if url and (words or config):
            raise ValueError("--url uses the server's models; give no MODEL, settings or --config")
        if url:
            connect = partial(endpoints.server, url, api_key)
        else:
            connect = partial(endpoints.in_process, _Models(config, words or []).settings_for)
        results = run_job(source, target, connect, concurrency)
    except (ValueError, OSError) as error:
        say(f"error: {error}")
        raise typer.Exit(1) from None
    say(f"{target} has {results.rows:,} rows, of which {results.errors:,} are errors")


class _Models:
    """Gives the settings for a line's model: the command line's, or else the one that it names."""

    def __init__(self, file: Path | None, words: list[str]) -> None:
        # A job has no route that loads adapters, so it serves only those that are listed.
        self._arguments = replace(read_arguments(file, words), enable_lora=False)
        self._settings = configure(self._arguments)[1]

    def settings_for(self, name: str) -> Settings:
        from ...workers.models.checkpoint import ModelError
        from ..batch.job import NoModel

        if self._arguments.model or self._arguments.config or not name:
            return self._settings
        try:
            return configure(replace(self._arguments, model=name))[1]
        except ModelError as error:
            raise NoModel(str(error)) from None

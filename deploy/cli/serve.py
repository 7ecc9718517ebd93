"""`prefixserve serve`: from a command line to a running server."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer

from ...configs.access import API_KEYS_VARIABLE
from ...configs.settings import Settings
from .config import as_encoder, load, read
from .flags import Arguments, as_words, parse_arguments
from .isolation import LEAN_RAY, isolated_environment

TAKES_FLAGS = {"ignore_unknown_options": True}


def serve(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL] [KEY=VALUE]... [FLAG]...",
            help="A hub name, a folder, a GGUF file or REPO:TYPE in place of the config's first "
            "model; settings such as workers=1 or speculation.drafter=none; and vLLM's flags, such "
            "as --max-model-len 8k.",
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
    address = [f"{key}={value}" for key, value in (("host", host), ("port", port)) if value]
    try:
        serve_config, settings = configure(read_arguments(config, [*(words or ()), *address]))
        with TemporaryDirectory(prefix="prefixserve-") as home:
            environment = isolated_environment(Path(home))
            ray_home = environment.pop("HOME")
            os.environ.update(LEAN_RAY | os.environ | environment)
            from .launch import run

            run(serve_config, settings, ray_home)
    except (ValueError, OSError) as error:
        say(f"error: {error}")
        raise typer.Exit(1) from None


def read_arguments(file: Path | None, words: list[str]) -> Arguments:
    """Keys given as flags go into the environment, so that no stored config holds them."""
    arguments = replace(parse_arguments(words), config=file)
    if file and (of_file := as_words(read(file))):
        arguments = _over(parse_arguments(of_file), arguments)
    for note in arguments.notes:
        say(note)
    if keys := arguments.api_keys or os.environ.get("VLLM_API_KEY", "").split():
        os.environ[API_KEYS_VARIABLE] = " ".join([os.environ.get(API_KEYS_VARIABLE, ""), *keys])
    return arguments


def configure(given: Arguments) -> tuple[dict[str, Any], Settings]:
    config, settings = load(given.config, given.model, given.overrides, given.keys)
    if given.model and _encodes(settings):
        return config, as_encoder(config, replaces_others=given.config is None)
    return config, settings


def say(text: str) -> None:
    print(f"prefixserve: {text}", file=sys.stderr, flush=True)


def _over(file: Arguments, line: Arguments) -> Arguments:
    return Arguments(
        None,
        line.model or file.model,
        file.overrides + line.overrides,
        file.keys | line.keys,
        line.api_keys or file.api_keys,
        file.notes + line.notes,
    )


def _encodes(settings: Settings) -> bool:
    from ...workers.models.checkpoint import Checkpoint
    from ...workers.models.encoders.families import is_encoder

    return bool(settings.models) and is_encoder(Checkpoint.of(settings.models[0], weights=False))

"""`prefixserve serve`: reads the command line, and runs a server on this machine."""

import os
import signal
import sys
import warnings
from contextlib import closing
from dataclasses import replace
from enum import StrEnum, auto
from functools import partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer

from ...configs.access import API_KEYS_VARIABLE
from ...configs.yaml_files import read
from ...workers.common.gc_tuning import collect_seldom
from .config import load
from .console import relay_replicas, say
from .flags import Arguments, as_words, parse_arguments
from .startup import fork_server
from .startup.checker import Checker
from .startup.isolation import LEAN_RAY, isolated_environment
from .startup.preparation import prepare


class Level(StrEnum):
    """The values of `--log-level`."""

    DEBUG = auto()
    INFO = auto()
    WARNING = auto()
    ERROR = auto()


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
        Path | None,
        typer.Option("--config", "-c", help="A config file, in place of the built-in one."),
    ] = None,
    host: Annotated[
        str | None, typer.Option(help="The address to listen on. By default, 127.0.0.1.")
    ] = None,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="The port to listen on. By default, 8000.")
    ] = None,
    log_level: Annotated[
        Level, typer.Option(case_sensitive=False, help="`debug` shows Ray's lines too.")
    ] = Level.INFO,
) -> None:
    """Serve models on this machine, until Ctrl-C or SIGTERM."""
    address = [f"{key}={value}" for key, value in (("host", host), ("port", port)) if value]
    try:
        given = read_arguments(config, [*(words or ()), *address])
        serve_config, settings = load(given.config, given.model, given.overrides, given.keys)
        say(f"version {version('prefixserve')}, checking {settings.served[0].model}")
        with TemporaryDirectory(prefix="prefixserve-") as home:
            _run(given, serve_config, Path(home), log_level)
    except (ValueError, OSError) as error:
        say(f"error: {error}")
        raise typer.Exit(1) from None


def read_arguments(file: Path | None, words: list[str]) -> Arguments:
    """Parse the command line, merged over `file` if that is a vLLM config.

    API keys given as flags go into the environment, so that no stored config holds them.
    """
    arguments = replace(parse_arguments(words), config=file)
    if file and (of_file := as_words(read(file))):
        arguments = arguments.over(parse_arguments(of_file))
    for note in arguments.notes:
        say(note)
    if keys := arguments.api_keys or os.environ.get("VLLM_API_KEY", "").split():
        os.environ[API_KEYS_VARIABLE] = " ".join([os.environ.get(API_KEYS_VARIABLE, ""), *keys])
    return arguments


def _run(given: Arguments, config: dict[str, Any], home: Path, level: Level) -> None:
    """Set Ray's environment, start the model checks, and only then import and start Ray."""
    collect_seldom()
    environment = isolated_environment(home)
    ray_home = environment.pop("HOME")
    bars = {} if sys.stderr.isatty() else {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    os.environ.update(LEAN_RAY | bars | os.environ | environment)
    if level != Level.DEBUG:
        warnings.simplefilter("ignore")
    forks = fork_server.start()
    with closing(Checker(partial(prepare, given), forks)) as checker:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        os.environ.update(relay_replicas(home, level))
        if forks:
            fork_server.serve_ray(forks, home)
        from .startup.launch import run

        run(config, checker.result, ray_home, verbose=level == Level.DEBUG)

"""Completes the config, and downloads and checks the models.

That needs torch. `serve` does it in a short-lived process, so that its own never imports torch.
"""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ....configs.engine import LoraSettings
from ....configs.keys import ConfigError
from ....configs.settings import Settings
from ....configs.vllm.options import ConfigKeys
from ..config import load
from ..console import say
from ..flags import Arguments
from .summary import ModelFormats

_VLLM_LOADING_VARIABLE = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"


@dataclass(frozen=True)
class Prepared:
    """The final config, and what the checks learnt about the machine and the models."""

    config: dict[str, Any]  # the whole Ray Serve config
    settings: Settings  # parsed from the `args` in that config
    gpus: int
    formats: dict[str, ModelFormats]  # by model name
    given: Arguments  # the command line, from which the config can be read again


def configure(given: Arguments, gpus: int = 0) -> tuple[dict[str, Any], Settings]:
    """Return the Ray Serve config and the settings, with the defaults that depend on the model.

    The config is loaded twice. The first load finds the model, which either generates or encodes.
    """

    def with_defaults(keys: ConfigKeys, encodes: bool = False) -> tuple[dict[str, Any], Settings]:
        return load(given.config, given.model, given.overrides, keys | given.keys, encodes)

    _, settings = with_defaults({})
    check_kind(given, settings)
    if given.model and _encodes(settings):
        return with_defaults({} if given.config else {"workers": 1}, encodes=True)
    defaults = _for_one_model(settings, gpus) if given.model and given.config is None else {}
    if given.enable_lora and settings.models:
        defaults |= _for_adapters(settings.models[0].lora)
    return with_defaults(defaults)


def check_kind(given: Arguments, settings: Settings) -> None:
    """Refuse a `--runner`, `--task` or `--convert` that the first model's files contradict."""
    if given.encodes is not None and settings.models and given.encodes != _encodes(settings):
        kind = "a model that generates" if given.encodes else "an encoder"
        raise ConfigError(
            f"the files of {settings.models[0].model} show {kind}, and --runner, --task or "
            "--convert cannot make it another kind"
        )


def prepare(given: Arguments) -> Prepared:
    """Complete the config for this machine, and run the preflight checks on it."""
    import torch

    from ...placement import Hardware, place
    from . import preflight

    logging.getLogger("prefixserve").setLevel(logging.ERROR)  # the replicas will warn
    hardware = Hardware.local(torch.cuda.device_count())
    config, settings = configure(given, hardware.gpus)
    formats = preflight.check(place(settings, hardware), hardware)
    return Prepared(config, settings, hardware.gpus, formats, given)


def _for_one_model(settings: Settings, gpus: int) -> dict[str, Any]:
    """Return the defaults for `serve MODEL`: as many workers as the GPUs hold, or else one.

    They replace those of the built-in config, which demonstrates two workers.
    """
    model = settings.models[0]
    # Each worker, prefill workers included, is counted as a GPU for each of its ranks.
    groups = gpus // model.ranks if model.device in ("auto", "cuda") else 0
    workers = 1 if model.autoscaling else max(1, groups - model.prefill_workers)
    # The built-in config also lists an embedding model, which stays off the GPUs and starts only
    # at its first request.
    encoders = {"encoders.on_demand": True, "encoders.device": "cpu"} if settings.encoders else {}
    return {"workers": workers} | encoders


def _for_adapters(lora: LoraSettings) -> ConfigKeys:
    """Return the keys that `--enable-lora` sets.

    Without listed adapters, the flag can only be meant for loading them while serving. That is
    confined to the current folder: `LLM` permits any folder, but a server must not.
    """
    if lora.folder:
        return {}
    asked = os.environ.get(_VLLM_LOADING_VARIABLE, "").lower() in ("1", "true")
    here = Path.cwd()
    # The root folder, which is its own parent, is never the default: it holds every file.
    if (lora.adapters and not asked) or here == here.parent:
        say("--enable-lora: to load adapters while serving, give lora.folder=FOLDER as well")
        return {}
    say(f"--enable-lora: adapters can be loaded from inside {here}; lora.folder names another")
    return {"lora.folder": str(here)}


def _encodes(settings: Settings) -> bool:
    """Return whether the first model's files show it to be an embedding model or a reranker."""
    from ....workers.models.checkpoint import Checkpoint
    from ....workers.models.encoders.families import is_encoder

    return bool(settings.models) and is_encoder(Checkpoint.of(settings.models[0], weights=False))

"""Downloads and checks the models. That takes torch, so `serve` does it in a process that ends."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ....configs.engine import LoraSettings
from ....configs.settings import Settings
from ....configs.vllm import Keys
from ..config import load
from ..console import say
from ..flags import Arguments

_VLLM_LOADING_VARIABLE = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"


class Facts(NamedTuple):
    weight_type: str
    tool_format: str


@dataclass(frozen=True)
class Prepared:
    config: dict[str, Any]
    settings: Settings
    gpus: int
    facts: dict[str, Facts]  # by model


def configure(given: Arguments, gpus: int = 0) -> tuple[dict[str, Any], Settings]:
    def with_defaults(keys: Keys, encodes: bool = False) -> tuple[dict[str, Any], Settings]:
        return load(given.config, given.model, given.overrides, keys | given.keys, encodes)

    _, settings = with_defaults({})
    if given.model and _encodes(settings):
        return with_defaults({} if given.config else {"workers": 1}, encodes=True)
    defaults = _for_one_model(settings, gpus) if given.model and given.config is None else {}
    if given.enable_lora and settings.models:
        defaults |= _for_adapters(settings.models[0].lora)
    return with_defaults(defaults)


def prepare(given: Arguments) -> Prepared:
    import torch

    from ...placement import Hardware, place
    from . import preflight

    logging.getLogger("prefixserve").setLevel(logging.ERROR)  # the replicas will warn
    hardware = Hardware.local(torch.cuda.device_count())
    config, settings = configure(given, hardware.gpus)
    facts = preflight.check(place(settings, hardware), hardware)
    return Prepared(config, settings, hardware.gpus, facts)


def _for_one_model(settings: Settings, gpus: int) -> dict[str, Any]:
    """Only a default changes: the built-in config is a demonstration of two workers."""
    model = settings.models[0]
    groups = gpus // model.tensor_parallel_size if model.device in ("auto", "cuda") else 0
    workers = 1 if model.autoscaling else max(1, groups - model.prefill_workers)
    encoders = {"encoders.on_demand": True, "encoders.device": "cpu"} if settings.encoders else {}
    return {"workers": workers} | encoders


def _for_adapters(lora: LoraSettings) -> Keys:
    """What `--enable-lora` sets. Without listed adapters it can only be meant for loading them.

    In `LLM` the option permits any folder, which a server must not.
    """
    if lora.folder:
        return {}
    asked = os.environ.get(_VLLM_LOADING_VARIABLE, "").lower() in ("1", "true")
    here = Path.cwd()
    if (lora.adapters and not asked) or here == here.parent:
        say("--enable-lora: to load adapters while serving, give lora.folder=FOLDER as well")
        return {}
    say(f"--enable-lora: adapters can be loaded from inside {here}; lora.folder names another")
    return {"lora.folder": str(here)}


def _encodes(settings: Settings) -> bool:
    from ....workers.models.checkpoint import Checkpoint
    from ....workers.models.encoders.families import is_encoder

    return bool(settings.models) and is_encoder(Checkpoint.of(settings.models[0], weights=False))

"""Downloads and checks the models. That takes torch, so `serve` does it in a process that ends."""

import logging
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...configs.settings import Settings
from .config import as_encoder, load
from .flags import Arguments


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
    config, settings = load(given.config, given.model, given.overrides, given.keys)
    if given.model and _encodes(settings):
        return config, as_encoder(config, replaces_others=given.config is None)
    if given.model and given.config is None:
        return load(None, given.model, given.overrides, _for_one_model(settings, gpus) | given.keys)
    return config, settings


def prepare(given: Arguments) -> Prepared:
    import torch

    from ..placement import Hardware, place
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
    return {"workers": workers, "encoders.on_demand": True, "encoders.device": "cpu"}


def _encodes(settings: Settings) -> bool:
    from ...workers.models.checkpoint import Checkpoint
    from ...workers.models.encoders.families import is_encoder

    return bool(settings.models) and is_encoder(Checkpoint.of(settings.models[0], weights=False))

"""What the families with recurrent layers share."""

import math

from ....kernels.recurrent import MAX_KEY_SIZE, Recurrence, Rule
from ..checkpoint import ModelError
from ..layers.recurrent import Mamba2
from .config import FULL, ModelConfig

SILU = ("silu", "swish")

_UNREACHED_TIME_STEP = 1e9  # JSON has no infinity, so some configs give a huge limit for none


def layer_types(config: ModelConfig, *others: str) -> list[str]:
    kinds = config.layer_types()
    for kind in kinds:
        config.require("the layer type", kind, ("linear_attention", FULL, *others))
    return kinds


def recurrence(config: ModelConfig, rule: Rule, activation: str, *fields: str) -> Recurrence:
    """From the config's field for the activation, and those for `Recurrence`'s sizes in order."""
    config.require(activation, config.get(activation), SILU)
    shape = Recurrence(rule, *map(config.get, fields))
    groups, heads, key_size = fields[:3]
    if shape.groups < 1 or shape.heads % shape.groups:
        raise ModelError(
            f"model {config.name!r} has {groups} {shape.groups}; "
            f"it must divide {heads}, which is {shape.heads}"
        )
    if shape.key_size > MAX_KEY_SIZE:
        raise ModelError(
            f"model {config.name!r} has {key_size} {shape.key_size}; "
            f"supported: up to {MAX_KEY_SIZE}"
        )
    return shape


def mamba2(
    config: ModelConfig, index: int, name: str, shape: Recurrence, eps: float, filter_bias: bool
) -> Mamba2:
    unlimited = (0.0, math.inf)
    least, most = config.get("time_step_limit", unlimited)
    if least > 0 or most < _UNREACHED_TIME_STEP:
        config.require("time_step_limit", (least, most), [unlimited])
    at = f"layers.{index}.{name}"
    return Mamba2(index, at, shape, config.text.hidden_size, eps, filter_bias)

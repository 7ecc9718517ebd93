"""Builds the parts that the families with recurrent layers share."""

import math

from ....kernels.recurrent import MAX_KEY_SIZE, Recurrence, Rule
from ..checkpoint import ModelError
from ..layers.mixers.recurrent import Mamba2
from .config import FULL, ModelConfig

SILU = ("silu", "swish")

_UNREACHED_TIME_STEP = 1e9  # JSON has no infinity, so some configs write a huge limit for "none"


def layer_types(config: ModelConfig, *others: str) -> list[str]:
    """Return each layer's type, which must be recurrent, full attention or one of `others`."""
    kinds = config.layer_types()
    for kind in kinds:
        config.require("the layer type", kind, ("linear_attention", FULL, *others))
    return kinds


def recurrence(config: ModelConfig, rule: Rule, activation: str, *fields: str) -> Recurrence:
    """Read and check the sizes of a recurrent layer.

    `activation` names the config's field for the activation. `fields` name those for the groups,
    heads, key size, value size and convolution taps, in that order.
    """
    config.require(activation, config.get(activation), SILU)
    shape = Recurrence(rule, *map(config.get, fields))
    groups_field, heads_field, key_size_field = fields[:3]
    if shape.groups < 1 or shape.heads % shape.groups:
        raise ModelError(
            f"model {config.name!r} has {groups_field} {shape.groups}; "
            f"it must divide {heads_field}, which is {shape.heads}"
        )
    if shape.key_size > MAX_KEY_SIZE:
        raise ModelError(
            f"model {config.name!r} has {key_size_field} {shape.key_size}; "
            f"supported: up to {MAX_KEY_SIZE}"
        )
    return shape


def mamba2(
    config: ModelConfig, index: int, name: str, shape: Recurrence, eps: float, filter_bias: bool
) -> Mamba2:
    """Describe the Mamba2 mixer `name` of a layer. A limit on its time step is refused."""
    unlimited = (0.0, math.inf)
    min_step, max_step = config.get("time_step_limit", unlimited)
    if min_step > 0 or max_step < _UNREACHED_TIME_STEP:
        config.require("time_step_limit", (min_step, max_step), [unlimited])
    prefix = f"layers.{index}.{name}"
    return Mamba2(index, prefix, shape, config.text.hidden_size, eps, filter_bias)

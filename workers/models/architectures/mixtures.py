"""Builds mixtures of experts from the tensor names and config fields that most families use.

A family that differs in one attribute changes it with `dataclasses.replace`.
"""

import math
from dataclasses import replace

from ....kernels.experts import MAX_EXPERTS, Routing
from ....kernels.linear import Activation
from ..checkpoint import ModelError
from ..layers.experts import Experts, Router
from ..loading.source import ExpertWeights
from . import parts
from .config import ModelConfig


def softmax_router(config: ModelConfig, name: str, normalise: bool = True) -> Router:
    """Describe a softmax router. With `normalise`, the chosen experts' weights sum to one."""
    return Router(name, config.text.hidden_size, Routing(*counts(config), normalise=normalise))


def sigmoid_router(config: ModelConfig, name: str) -> Router:
    """Describe DeepSeek-V3's router, which chooses among groups of experts and has a bias."""
    config.require("scoring_func", config.get("scoring_func", "sigmoid"), ("sigmoid",))
    config.require("topk_method", config.get("topk_method", "noaux_tc"), ("noaux_tc",))
    normalise = config.get("norm_topk_prob", True)
    scale = config.get("routed_scaling_factor", 1.0)
    routing = Routing(*counts(config), "sigmoid", bool(normalise), float(scale), *_groups(config))
    return Router(name, config.text.hidden_size, routing, f"{name}.e_score_correction_bias")


def deepseek_v2_router(config: ModelConfig, name: str) -> Router:
    """Describe DeepSeek-V2's router: a scaled softmax, which may choose among groups of experts."""
    method = config.get("topk_method", "greedy")
    config.require("scoring_func", config.get("scoring_func", "softmax"), ("softmax",))
    config.require("topk_method", method, ("greedy", "group_limited_greedy"))
    config.refuse("norm_topk_prob")  # transformers ignores it, and DeepSeek's own code does not
    groups = (1, 1) if method == "greedy" else _groups(config)
    scale = float(config.get("routed_scaling_factor", 1.0))
    routing = Routing(*counts(config), "softmax", False, scale, *groups)
    return Router(name, config.text.hidden_size, routing)


def _groups(config: ModelConfig) -> tuple[int, int]:
    """Return how many groups the experts form, and from how many of them a token may choose."""
    count, chosen = counts(config)
    groups = config.get("n_group", 1)
    _require_in(config, "n_group", groups, [n for n in range(1, count // 2 + 1) if count % n == 0])
    kept = config.get("topk_group", groups)
    min_kept = math.ceil(chosen * groups / count)  # the kept groups must hold enough experts
    _require_in(config, "topk_group", kept, range(min_kept, groups + 1))
    return groups, kept


def experts(
    router: Router,
    prefix: str,
    size: int,
    activation: Activation,
    up: tuple[str, ...] = ("gate_proj", "up_proj"),
    down: str = "down_proj",
    width: int | None = None,
) -> Experts:
    """Describe experts that are MLPs of intermediate size `size`, stored under `prefix`.

    The checkpoint may stack them, or hold tensors named `up` and `down` for each. With only one
    name in `up`, they have no gate. `width` is the size of their input and output, if that differs
    from the router's input.
    """
    count = router.routing.experts
    width = width or router.inputs
    stacked = "gate_up_proj" if len(up) == 2 else "up_proj"
    return Experts(
        router,
        ExpertWeights(f"{prefix}.{stacked}", count, len(up) * size, width, up),
        activation,
        ExpertWeights(f"{prefix}.down_proj", count, width, size, (down,)),
    )


def deepseek_experts(config: ModelConfig, index: int) -> Experts:
    """Describe DeepSeek's experts, whose shared experts are stored as one wide MLP."""
    prefix = f"layers.{index}.mlp"
    size = config.text.moe_intermediate_size
    router = deepseek_v2_router if config.text.model_type == "deepseek_v2" else sigmoid_router
    routed = experts(router(config, f"{prefix}.gate"), f"{prefix}.experts", size, config.activation)
    shared_size = size * config.get("n_shared_experts", 0)
    if not shared_size:
        return routed
    return replace(routed, shared=parts.gated_mlp(config, index, "mlp.shared_experts", shared_size))


def counts(config: ModelConfig) -> tuple[int, int]:
    """Return how many experts a layer has, and how many of them each token goes through."""
    count_field = _first_present(config, "n_routed_experts", "num_experts", "num_local_experts")
    top_k_field = _first_present(config, "top_k_experts", "num_experts_per_tok")
    _require_in(config, count_field, config.get(count_field), range(1, MAX_EXPERTS + 1))
    _require_in(config, top_k_field, config.get(top_k_field), range(1, config.get(count_field) + 1))
    return config.get(count_field), config.get(top_k_field)


def _first_present(config: ModelConfig, *fields: str) -> str:
    """Return the first of these field names that the config has, or else the last."""
    return next((field for field in fields if config.get(field) is not None), fields[-1])


def _require_in(
    config: ModelConfig, field: str, value: object, accepted: range | list[int]
) -> None:
    if not isinstance(accepted, range):
        config.require(field, value, accepted or [1])
    elif value not in accepted:
        raise ModelError(
            f"model {config.name!r} has {field} {value!r}; "
            f"supported: {accepted.start} to {accepted.stop - 1}"
        )

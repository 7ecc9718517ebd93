"""Mixtures of experts under the names and config fields that most families keep.

A family that differs in a field changes it with `dataclasses.replace`.
"""

from dataclasses import replace

from ....kernels.experts import MAX_EXPERTS, Routing
from ....kernels.interface import Activation
from ..checkpoint import ModelError
from ..layers.experts import Experts, Router
from ..loading.source import ExpertWeights
from . import parts
from .config import ModelConfig


def softmax_router(config: ModelConfig, name: str, normalise: bool = True) -> Router:
    return Router(name, config.text.hidden_size, Routing(*counts(config), normalise=normalise))


def sigmoid_router(config: ModelConfig, name: str) -> Router:
    """DeepSeek-V3's, with groups and a bias."""
    config.require("scoring_func", config.get("scoring_func", "sigmoid"), ("sigmoid",))
    config.require("topk_method", config.get("topk_method", "noaux_tc"), ("noaux_tc",))
    count, chosen = counts(config)
    groups = config.get("n_group", 1)
    _check(config, "n_group", groups, [n for n in range(1, count // 2 + 1) if count % n == 0])
    kept = config.get("topk_group", groups)
    _check(config, "topk_group", kept, range(-(-chosen * groups // count), groups + 1))
    normalise = config.get("norm_topk_prob", True)
    scale = config.get("routed_scaling_factor", 1.0)
    routing = Routing(count, chosen, "sigmoid", bool(normalise), float(scale), groups, kept)
    return Router(name, config.text.hidden_size, routing, f"{name}.e_score_correction_bias")


def experts(
    router: Router,
    at: str,
    size: int,
    activation: Activation,
    up: tuple[str, ...] = ("gate_proj", "up_proj"),
    down: str = "down_proj",
    width: int | None = None,
) -> Experts:
    """MLPs of `size` under `at`, stacked or a tensor each. With one name in `up`, none has a gate.

    They read and write `width` values, if that is not the router's input.
    """
    count = router.routing.experts
    width = width or router.inputs
    stacked = "gate_up_proj" if len(up) == 2 else "up_proj"
    return Experts(
        router,
        ExpertWeights(f"{at}.{stacked}", count, len(up) * size, width, up),
        activation,
        ExpertWeights(f"{at}.down_proj", count, width, size, (down,)),
    )


def deepseek_experts(config: ModelConfig, index: int) -> Experts:
    """With a sigmoid router and shared experts, which are stored as one wide MLP."""
    at = f"layers.{index}.mlp"
    size = config.text.moe_intermediate_size
    routed = experts(sigmoid_router(config, f"{at}.gate"), f"{at}.experts", size, config.activation)
    if not (shared_size := size * config.get("n_shared_experts", 0)):
        return routed
    return replace(routed, shared=parts.gated_mlp(config, index, "mlp.shared_experts", shared_size))


def counts(config: ModelConfig) -> tuple[int, int]:
    """Of a layer's experts, and of those that a token takes."""
    total = _first(config, "n_routed_experts", "num_experts", "num_local_experts")
    each = _first(config, "top_k_experts", "num_experts_per_tok")
    _check(config, total, config.get(total), range(1, MAX_EXPERTS + 1))
    _check(config, each, config.get(each), range(1, config.get(total) + 1))
    return config.get(total), config.get(each)


def _first(config: ModelConfig, *fields: str) -> str:
    return next((field for field in fields if config.get(field) is not None), fields[-1])


def _check(config: ModelConfig, field: str, value: object, accepted: range | list[int]) -> None:
    if not isinstance(accepted, range):
        config.require(field, value, accepted or [1])
    elif value not in accepted:
        raise ModelError(
            f"model {config.name!r} has {field} {value!r}; "
            f"supported: {accepted.start} to {accepted.stop - 1}"
        )

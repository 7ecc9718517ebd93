"""Applies `hf_overrides`: the fields of a model's config that the operator replaces."""

from collections.abc import Mapping
from typing import Any

_SUB_CONFIGS = ("text_config", "vision_config")
_ROPE = ("rope_scaling", "rope_parameters")  # the old name and the new


def overridden(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `config` with `overrides` applied.

    The fields of `text_config` and `vision_config` are replaced one by one. Any other mapping is
    replaced whole, except that new rotary parameters keep the stored base and partial factor.
    """
    merged = {**config, **overrides}
    for sub_config in _SUB_CONFIGS:
        if isinstance(config.get(sub_config), Mapping) and isinstance(
            overrides.get(sub_config), Mapping
        ):
            merged[sub_config] = overridden(config[sub_config], overrides[sub_config])
    if names := [name for name in _ROPE if name in overrides]:
        stored = config.get("rope_parameters") or {}
        base = {
            key: stored[key] for key in ("rope_theta", "partial_rotary_factor") if key in stored
        }
        base |= {key: overrides[key] for key in base.keys() & overrides.keys()}
        merged.pop("rope_scaling", None)
        merged["rope_parameters"] = base | (overrides[names[-1]] or {"rope_type": "default"})
    elif "rope_theta" in overrides and config.get("rope_parameters"):
        merged["rope_parameters"] = config["rope_parameters"] | {"rope_theta": merged["rope_theta"]}
    return merged

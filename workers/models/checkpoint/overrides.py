"""`hf_overrides`: fields of a model's config that the operator replaces."""

from collections.abc import Mapping
from typing import Any

_PARTS = ("text_config", "vision_config")
_ROPE = ("rope_scaling", "rope_parameters")  # the old name and the new


def overridden(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A part's fields are replaced one by one. Any other mapping is replaced whole."""
    merged = {**config, **overrides}
    for part in _PARTS:
        if isinstance(config.get(part), Mapping) and isinstance(overrides.get(part), Mapping):
            merged[part] = overridden(config[part], overrides[part])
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

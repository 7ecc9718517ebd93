"""Reads what a safetensors checkpoint's config declares about its quantisation.

The details that a config leaves out are read off the tensors, in `loading/schemes`.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from .files import ModelError

Config = dict[str, Any]

# What may precede a module's name in the patterns of a config.
_PREFIXES = ("", "model.", "model.language_model.", "language_model.model.", "backbone.")
_EVERY_LAYER = ("Linear",)
# The bits and the group size of each of ModelOpt's algorithms.
_MODELOPT = {"FP8": (8, None), "FP8_PER_CHANNEL_PER_TOKEN": (8, None), "FP8_PB_WO": (8, 128)}
_MODELOPT |= {"NVFP4": (4, 16), "W4A16_NVFP4": (4, 16)}
_COMPRESSED_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mixed-precision",
)


@dataclass(frozen=True)
class Scheme:
    """How one set of linear layers is quantised."""

    bits: int
    group: int | None  # how many inputs share a scale; None means a whole row or more
    targets: Sequence[str] = _EVERY_LAYER  # patterns for the modules that it applies to
    scale_bits: float = 16  # the size of a group's scale, with any zero point
    fp8_inputs: bool = False  # whether the checkpoint was made for inputs rounded to FP8


@dataclass(frozen=True)
class Quantisation:
    """A checkpoint's quantisation method, its schemes, and the modules that it leaves out."""

    method: str
    schemes: Sequence[Scheme]
    ignored: Sequence[str] = ()

    def bits_of(self, module: str) -> float | None:
        """Return a linear layer's bits per weight, scales included, or None if not quantised."""
        if _matches(module, self.ignored):
            return None
        for scheme in self.schemes:
            if "Linear" in scheme.targets or _matches(module, scheme.targets):
                scale_bits = scheme.scale_bits / scheme.group if scheme.group else 0
                return scheme.bits + scale_bits
        return None

    @cached_property
    def fp8_inputs(self) -> bool:
        """Whether every scheme of 8-bit weights has its inputs in FP8."""
        return {scheme.fp8_inputs for scheme in self.schemes if scheme.bits == 8} == {True}


def read_quantisation(
    name: str, config: Config, modelopt_config: Config | None
) -> Quantisation | None:
    """Return the declared quantisation, if any, or raise `ModelError` for an unsupported one.

    `modelopt_config` is hf_quant_config.json, the only place where some checkpoints declare it.
    """
    try:
        declared = (
            config.get("quantization_config")
            or config.get("compression_config")
            or (config.get("text_config") or {}).get("quantization_config")
            or (modelopt_config or {}).get("quantization")
        )
        if not declared:
            return None
        method = declared.get("quant_method", "modelopt" if "quant_algo" in declared else None)
        _require({"quant_method": method}, "quant_method", tuple(METHODS))
        return METHODS[method](declared)
    except _Unsupported as error:
        raise ModelError(f"model {name!r} is quantised with {error}") from None
    except (AttributeError, LookupError, TypeError, re.error) as error:
        raise ModelError(f"model {name!r} has an unusable quantization_config: {error!r}") from None


class _Unsupported(Exception):
    """An unsupported setting. The message follows the words "the model is quantised with"."""


def _require(config: Config, field: str, supported: Sequence[object]) -> Any:
    """Return a field's value if it is supported. A missing field takes the first value."""
    if (value := config.get(field, supported[0])) not in supported:
        raise _Unsupported(f"{field} {value!r:.80}; supported: {', '.join(map(str, supported))}")
    return value


def _refuse(config: Config, *fields: str) -> None:
    for field in filter(config.get, fields):
        raise _Unsupported(f"{field} {config[field]!r:.80}, which is not supported")


def _group_size(size: int | None, allows_16: bool = False) -> int | None:
    """Check a declared group size, and return it, or None if a whole row shares a scale."""
    if size is None or size < 0:
        return None
    if size % 32 and not (allows_16 and size == 16):
        raise _Unsupported(f"group_size {size}; supported are multiples of 32, and -1")
    return size


def _unquantised_modules(config: Config) -> list[str]:
    listed = config.get("modules_to_not_convert") or config.get("ignored_layers") or ()
    return [*listed] if config.get("lm_head") else ["lm_head", *listed]


def _fp8(config: Config) -> Quantisation:
    _require(config, "fmt", ("e4m3", "float8_e4m3fn"))
    *_, block = config.get("weight_block_size") or [None]
    fp8_inputs = config.get("activation_scheme", "dynamic") in ("dynamic", "static")
    scheme = Scheme(8, _group_size(block), scale_bits=32, fp8_inputs=fp8_inputs)
    return Quantisation("fp8", [scheme], _unquantised_modules(config))


def _awq(config: Config) -> Quantisation:
    _require({"version": str(config.get("version") or "gemm").lower()}, "version", ("gemm",))
    scheme = Scheme(
        _require(config, "bits", (4,)), _group_size(config.get("group_size")), scale_bits=40
    )
    return Quantisation("awq", [scheme], _unquantised_modules(config))


def _gptq(config: Config) -> Quantisation:
    _refuse(config, "is_marlin_format", "rotation")
    _require(config, "pack_dtype", ("int32",))
    method = _require(config, "checkpoint_format", ("gptq", "gptq_v2"))
    scheme = Scheme(_require(config, "bits", (4, 8)), _group_size(config.get("group_size")))
    return Quantisation(
        method, [scheme], _unquantised_modules(config) + _dynamic_exclusions(config)
    )


def _dynamic_exclusions(config: Config) -> list[str]:
    """Return patterns for the modules that GPTQ's `dynamic` excludes.

    A key that starts with `-:` excludes modules. Any other key overrides settings for some modules,
    which is refused.
    """
    excluded = []
    for key, overrides in (config.get("dynamic") or {}).items():
        if key.startswith("-:"):
            excluded.append("re:" + re.compile(key.removeprefix("-:")).pattern)
        elif any(config.get(field) != value for field, value in overrides.items()):
            raise _Unsupported(
                f"dynamic settings {overrides!r:.80} for {key!r:.80}; supported are only exclusions"
            )
    return excluded


def _mxfp4(config: Config) -> Quantisation:
    return Quantisation(
        "mxfp4", [Scheme(4, 32, ["experts"], scale_bits=8)], _unquantised_modules(config)
    )


def _compressed_tensors(config: Config) -> Quantisation:
    _refuse(config, "transform_config")
    _require(config.get("sparsity_config") or {}, "format", ("dense",))
    _require(config, "format", _COMPRESSED_FORMATS)
    _require(config, "quantization_status", ("compressed", "frozen"))
    return Quantisation("compressed-tensors", _schemes(config), config.get("ignore") or ())


def _schemes(config: Config) -> list[Scheme]:
    schemes = []
    for group in config["config_groups"].values():
        if weights := group.get("weights"):
            bits = _require(weights, "num_bits", (8, 4))
            fp4 = bits == 4 and weights.get("type") == "float"
            *_, size = weights.get("block_structure") or [weights.get("group_size")]
            targets = group.get("targets") or _EVERY_LAYER
            inputs = group.get("input_activations") or {}
            fp8_inputs = inputs.get("type") == "float" and inputs.get("num_bits") == 8
            scale_bits = 8 if fp4 else 16
            schemes.append(Scheme(bits, _group_size(size, fp4), targets, scale_bits, fp8_inputs))
    return schemes


def _modelopt(config: Config) -> Quantisation:
    def scheme(layer_config: Config, targets: Sequence[str]) -> Scheme:
        algorithm = _require(layer_config, "quant_algo", tuple(_MODELOPT))
        fp8_inputs = algorithm in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN")
        return Scheme(*_MODELOPT[algorithm], targets, 8, fp8_inputs)

    ignored = config.get("ignore") or config.get("exclude_modules") or ()
    if config.get("quant_algo") != "MIXED_PRECISION":
        return Quantisation("modelopt", [scheme(config, _EVERY_LAYER)], ignored)
    layers = config["quantized_layers"].items()
    return Quantisation(
        "modelopt", [scheme(layer_config, [name]) for name, layer_config in layers], ignored
    )


def _matches(module: str, patterns: Sequence[str]) -> bool:
    """Return whether a pattern matches: a regular expression, a glob, or parts of the name."""
    names = [prefix + module for prefix in _PREFIXES]

    def match(pattern: str, name: str) -> bool:
        if pattern.startswith("re:"):
            return bool(re.match(pattern[3:], name))
        if "*" in pattern:
            return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
        return f".{pattern}." in f".{name}."

    return any(match(pattern, name) for pattern in patterns for name in names)


METHODS: dict[str, Callable[[Config], Quantisation]] = {
    "fp8": _fp8,
    "awq": _awq,
    "gptq": _gptq,
    "mxfp4": _mxfp4,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
}

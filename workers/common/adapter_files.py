"""Reads and validates PEFT's LoRA files, for both routers and workers."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError
from safetensors import SafetensorError, deserialize

from .protocol.worker_info import LoraTargets

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"

_TENSOR = re.compile(
    r"base_model\.model\.(?P<path>(?:(?:model|text_model|language_model)\.)*"
    r"layers\.(?P<layer>0|[1-9]\d{0,5})\.(?P<module>[\w.]+))\.lora_[AB]\.weight"
)
_FLOAT_TYPES = ("F32", "BF16", "F16")
_ACCEPTED: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # The other initialisations change the base model's weights too.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "nora"),
}
_CHOOSE_MODULES = ("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern")
_FOR_TRAINING = ("inference_mode", "lora_dropout", "megatron_core", "qalora_group_size")
_FOR_INITIALISING = tuple(
    f"{name}_config" for name in ("astra", "corda", "eva", "loftq", "lora_ga")
)
_NOTES = ("auto_mapping", "base_model_name_or_path", "peft_version", "revision", "task_type")
_WITHOUT_EFFECT = {*_CHOOSE_MODULES, *_FOR_TRAINING, *_FOR_INITIALISING, *_NOTES}


class AdapterError(ValueError):
    """An adapter is unusable. The message continues a sentence that starts with its name."""


@dataclass(frozen=True, slots=True)
class LoraModule:
    """The LoRA weights of one linear layer, which add `x @ down.T @ up.T * scaling`.

    Each tensor is a dict of `dtype`, `shape` and `data`, as safetensors deserializes it.
    """

    layer: int
    name: str
    scaling: float
    down: dict[str, Any]
    up: dict[str, Any]


class _Scaling(BaseModel):
    """The options of `adapter_config.json` that set each module's rank and scaling."""

    model_config = ConfigDict(allow_inf_nan=False)

    r: PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, PositiveInt] = {}
    alpha_pattern: dict[str, float] = {}

    def of(self, path: str) -> tuple[int, float]:
        """Returns the rank and scaling of the module at `path`."""
        rank = int(_first_match(self.rank_pattern, path, self.r))
        alpha = _first_match(self.alpha_pattern, path, self.lora_alpha)
        return rank, alpha / (rank**0.5 if self.use_rslora else rank)


@dataclass(frozen=True, slots=True)
class AdapterFiles:
    """An adapter's two files, read once so that the digest covers the bytes that are used."""

    config: bytes
    weights: bytes

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls(_read(folder / CONFIG_FILE), _read(folder / WEIGHTS_FILE))

    def digest(self) -> bytes:
        """Returns the SHA-256 that identifies the adapter, whatever its name or path."""
        return sha256(sha256(self.config).digest() + sha256(self.weights).digest()).digest()

    def modules(self, targets: LoraTargets) -> list[LoraModule]:
        """Parses the adapter, and refuses whatever would make the answers differ from PEFT's."""
        scaling = _read_options(self.config)
        try:
            tensors = dict(deserialize(self.weights))
        except SafetensorError as error:
            raise AdapterError(f"has an unreadable {WEIGHTS_FILE}: {error}") from None
        if not tensors:
            raise AdapterError(f"has no tensors in {WEIGHTS_FILE}")
        return list(_modules(tensors, scaling, targets))


def _read(file: Path) -> bytes:
    try:
        if not file.is_file():
            raise AdapterError(f"has no {file.name}; give a folder that PEFT saved as safetensors")
        return file.read_bytes()
    except OSError as error:
        raise AdapterError(f"has an unreadable {file.name}: {error.strerror}") from None


def _read_options(config: bytes) -> _Scaling:
    """Parses the config. An unknown option is refused unless it is empty or false."""
    try:
        options = json.loads(config)
    except (ValueError, RecursionError) as error:
        raise AdapterError(f"has an {CONFIG_FILE} that is not valid JSON: {error}") from None
    if not isinstance(options, dict):
        raise AdapterError(f"has an {CONFIG_FILE} that is not a JSON object")
    options = {name: value for name, value in options.items() if value is not None}
    for name, value in ({"peft_type": None} | options).items():
        if name in _ACCEPTED and value not in _ACCEPTED[name]:
            accepted = ", ".join(map(json.dumps, _ACCEPTED[name]))
            raise AdapterError(f"sets {name} to {json.dumps(value):.80}; supported: {accepted}")
        if value and name not in {*_ACCEPTED, *_WITHOUT_EFFECT, *_Scaling.model_fields}:
            raise AdapterError(
                f"sets {name:.80} to {json.dumps(value):.80}, an option that is not supported; "
                "supported are LoRA and rsLoRA, with rank_pattern and alpha_pattern"
            )
    try:
        return _Scaling.model_validate(options)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise AdapterError(
            f"sets {where} to {json.dumps(first['input']):.80}: {first['msg'].lower()}"
        ) from None


def _modules(
    tensors: dict[str, dict[str, Any]], scaling: _Scaling, targets: LoraTargets
) -> Iterator[LoraModule]:
    for path, layer, name in sorted({_locate(tensor, targets) for tensor in sorted(tensors)}):
        rank, scale = scaling.of(path)
        inputs, outputs = targets.layers[layer][name]
        if rank > targets.max_rank:
            raise AdapterError(
                f"has rank {rank} at {path}, above lora.max_rank, {targets.max_rank}"
            )
        down = _tensor(tensors, f"{path}.lora_A", [rank, inputs])
        up = _tensor(tensors, f"{path}.lora_B", [outputs, rank])
        yield LoraModule(layer, name, scale, down, up)


def _locate(tensor: str, targets: LoraTargets) -> tuple[str, int, str]:
    """Returns the module path, layer and module name of a tensor, or refuses the tensor."""
    match = _TENSOR.fullmatch(tensor)
    layers = dict(enumerate(targets.layers))
    if not match or match["module"] not in layers.get(int(match["layer"]), ()):
        modules = dict.fromkeys(name for layer in targets.layers for name in layer)
        raise AdapterError(
            f"holds {tensor:.200}; supported are lora_A and lora_B of {', '.join(modules)} "
            f"in the decoder's {len(layers)} layers"
        )
    return match["path"], int(match["layer"]), match["module"]


def _tensor(tensors: dict[str, dict[str, Any]], name: str, shape: list[int]) -> dict[str, Any]:
    tensor = tensors.get(f"base_model.model.{name}.weight")
    if tensor is None:
        raise AdapterError(f"lacks {name}")
    if tensor["dtype"] not in _FLOAT_TYPES:
        raise AdapterError(f"has {name} in {tensor['dtype']}; supported: {', '.join(_FLOAT_TYPES)}")
    if tensor["shape"] != shape:
        raise AdapterError(
            f"has {name} of shape {tensor['shape']}, but this model and the rank in {CONFIG_FILE} "
            f"need {shape}"
        )
    return tensor


def _first_match(patterns: Mapping[str, float], path: str, default: float) -> float:
    """Returns the value of the first pattern that matches the last parts of a module's path."""
    for pattern, value in patterns.items():
        try:
            if re.fullmatch(rf"(?:.*\.)?(?:{pattern})", path):
                return value
        except re.error as error:
            raise AdapterError(f"has the invalid pattern {pattern!r}: {error.msg}") from None
    return default

"""Reads the sentence-transformers modules that follow a transformer."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ..checkpoint import Checkpoint, ModelError, hub, read_json
from ..checkpoint.files import SINGLE_FILE
from ..checkpoint.headers import read_headers
from .head import POOLINGS, Dense, identity, softmax

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "Identity": identity,
    "Tanh": torch.tanh,
    "Sigmoid": torch.sigmoid,
    "ReLU": F.relu,
    "GELU": F.gelu,
    "SiLU": F.silu,
    "Softmax": softmax,
}
# Older files switch each pooling on by a flag, and concatenate them in this order.
_POOLING_FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


class ModuleEntry(NamedTuple):
    """One entry of modules.json."""

    kind: str  # its class name, such as "Pooling"
    folder: Path

    @property
    def config(self) -> dict:
        return read_json(self.folder / "config.json")


def read_modules(checkpoint: Checkpoint) -> list[ModuleEntry]:
    """Return the modules after the transformer, and refuse a pipeline that is not supported."""
    path = checkpoint.folder / "modules.json"
    if not path.is_file():
        return []
    try:
        listed = json.loads(path.read_bytes())
        modules = [
            ModuleEntry(entry["type"].rpartition(".")[2], path.parent / entry["path"])
            for entry in listed
        ]
    except (ValueError, TypeError, KeyError) as error:
        raise ModelError(f"cannot read {path}: {error!r}") from error
    kinds = [module.kind for module in modules]
    pools = kinds[:2] == ["Transformer", "Pooling"] and set(kinds[2:]) <= {"Dense", "Normalize"}
    if not pools and kinds not in (["Transformer"], ["Transformer", "LogitScore"]):
        raise ModelError(
            f"encoder {checkpoint.name!r} has the modules {', '.join(kinds)}; supported: "
            "Transformer, then LogitScore, or Pooling and any of Dense and Normalize"
        )
    return modules[1:]


def poolings(module: ModuleEntry) -> list[str]:
    """Return the names of the poolings that a Pooling module concatenates."""
    config = module.config
    flagged = [name for flag, name in _POOLING_FLAGS.items() if config.get(f"pooling_mode_{flag}")]
    named = config.get("pooling_mode") or flagged or "mean"
    names = [named] if isinstance(named, str) else named
    if set(names) - set(POOLINGS):
        raise ModelError(
            f"{module.folder} has pooling_mode {named!r}; supported: {', '.join(POOLINGS)}"
        )
    return names


def check_dense_tensor_names(checkpoint: Checkpoint, module: ModuleEntry) -> None:
    """Refuse a Dense module whose file does not hold exactly the tensors that `dense` reads.

    If the file has not been downloaded, only its header is read from the hub.
    """
    path = module.folder / SINGLE_FILE
    if checkpoint.commit and not path.is_file():
        file_name = path.relative_to(checkpoint.folder).as_posix()
        stored = set(hub.file_headers(checkpoint.name, checkpoint.commit, file_name))
    else:
        stored = set(read_headers(path))
    needed = {"linear.weight"}
    if module.config.get("bias"):
        needed.add("linear.bias")
    if missing := needed - stored:
        raise ModelError(f"{path} lacks the tensor {', '.join(sorted(missing))}")
    if extra := stored - {"linear.weight", "linear.bias"}:
        raise ModelError(f"{path} has {', '.join(sorted(extra))}; supported: a weight and a bias")


def dense(module: ModuleEntry) -> Dense:
    """Load a Dense module, in float64."""
    path = module.folder / SINGLE_FILE
    try:
        tensors = load_file(path)
    except (OSError, SafetensorError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error
    bias = tensors["linear.bias"].double() if "linear.bias" in tensors else None
    return Dense(tensors["linear.weight"].double(), bias, dense_activation(module))


def dense_activation(module: ModuleEntry) -> Callable[[Tensor], Tensor]:
    """Return a Dense module's activation, and refuse a variant that is not supported."""
    if module.config.get("use_residual"):
        raise ModelError(
            f"{module.folder} is a Dense module with use_residual, which is unsupported"
        )
    return activation(module.config.get("activation_function", "Tanh"))


def activation(class_path: str) -> Callable[[Tensor], Tensor]:
    """Return the activation that a class path such as `torch.nn.Tanh` names."""
    name = class_path.rpartition(".")[2]
    if name not in _ACTIVATIONS:
        raise ModelError(
            f"the activation {class_path!r} is unsupported; supported: {', '.join(_ACTIVATIONS)}"
        )
    return _ACTIVATIONS[name]

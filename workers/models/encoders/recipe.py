"""How a checkpoint is meant to be used, as its sentence-transformers files lay down."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ..checkpoint import Checkpoint, ModelError, read_json
from ..loading.safetensors import SafetensorsFiles
from .families import family_of
from .head import POOLINGS, Dense, Head, normalize

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "Identity": lambda rows: rows,
    "Tanh": torch.tanh,
    "Sigmoid": torch.sigmoid,
    "ReLU": F.relu,
    "GELU": F.gelu,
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

Module = tuple[str, Path]  # its class name and its folder


@dataclass(frozen=True)
class Recipe:
    reranks: bool
    max_tokens: int
    lower_case: bool
    prompt: str  # goes before every text, or before the query
    head: Head


def read_recipe(checkpoint: Checkpoint) -> Recipe:
    """Without such files, a classifier reranks and any other model is mean-pooled."""
    positions = family_of(checkpoint).most_tokens(checkpoint)
    general = _optional(checkpoint.folder / "config_sentence_transformers.json")
    text = _optional(checkpoint.folder / "sentence_bert_config.json")
    prompt = general.get("prompts", {}).get(general.get("default_prompt_name")) or ""
    modules = _modules(checkpoint)
    architectures = checkpoint.raw_config.get("architectures") or ()
    reranks = not modules and any(a.endswith("ForSequenceClassification") for a in architectures)
    return Recipe(
        reranks=reranks,
        max_tokens=min(
            text.get("max_seq_length") or checkpoint.tokenizer.model_max_length, positions
        ),
        lower_case=bool(text.get("do_lower_case")),
        prompt=prompt,
        head=_scorer(checkpoint, general) if reranks else _embedder(checkpoint, modules, prompt),
    )


def _optional(path: Path) -> dict:
    return read_json(path) if path.is_file() else {}


def _modules(checkpoint: Checkpoint) -> list[Module]:
    """Those that follow the transformer."""
    path = checkpoint.folder / "modules.json"
    if not path.is_file():
        return []
    try:
        listed = json.loads(path.read_bytes())
        modules = [(m["type"].rpartition(".")[2], checkpoint.folder / m["path"]) for m in listed]
    except (ValueError, TypeError, KeyError) as error:
        raise ModelError(f"cannot read {path}: {error!r}") from error
    kinds = [kind for kind, _ in modules]
    starts_well = kinds[:2] in (["Transformer"], ["Transformer", "Pooling"])
    if not starts_well or set(kinds[2:]) - {"Dense", "Normalize"}:
        raise ModelError(
            f"encoder {checkpoint.name!r} has the modules {', '.join(kinds)}; supported: "
            "Transformer, then Pooling, then any of Dense and Normalize"
        )
    return modules[1:]


def _embedder(checkpoint: Checkpoint, modules: list[Module], prompt: str) -> Head:
    poolings = _poolings(modules[0][1] / "config.json", prompt) if modules else ["mean"]
    dimensions = len(poolings) * checkpoint.config.hidden_size
    steps = [_dense(folder) if kind == "Dense" else normalize for kind, folder in modules[1:]]
    for step in steps:
        if isinstance(step, Dense):
            dimensions = len(step.weight)
    return Head(poolings, steps, dimensions)


def _poolings(path: Path, prompt: str) -> list[str]:
    config = read_json(path)
    flagged = [name for flag, name in _POOLING_FLAGS.items() if config.get(f"pooling_mode_{flag}")]
    named = config.get("pooling_mode") or flagged or "mean"
    names = [named] if isinstance(named, str) else named
    if set(names) - set(POOLINGS):
        raise ModelError(f"{path} has pooling_mode {named!r}; supported: {', '.join(POOLINGS)}")
    if prompt and not config.get("include_prompt", True):
        raise ModelError(f"{path} leaves the default prompt out of pooling, which is unsupported")
    return names


def _dense(folder: Path) -> Dense:
    config = read_json(folder / "config.json")
    if config.get("use_residual"):
        raise ModelError(f"{folder} is a Dense module with use_residual, which is unsupported")
    try:
        tensors = load_file(folder / "model.safetensors")
    except (OSError, SafetensorError) as error:
        raise ModelError(f"cannot read {folder / 'model.safetensors'}: {error}") from error
    bias = tensors["linear.bias"].double() if "linear.bias" in tensors else None
    activation = _activation(config.get("activation_function", "Tanh"))
    return Dense(tensors["linear.weight"].double(), bias, activation)


def _scorer(checkpoint: Checkpoint, general: dict) -> Head:
    if (labels := checkpoint.config.num_labels) != 1:
        raise ModelError(
            f"encoder {checkpoint.name!r} classifies into {labels} labels; a reranker has 1"
        )
    config = checkpoint.raw_config
    last = (
        general.get("activation_fn")
        or config.get("sentence_transformers", {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    )
    files = SafetensorsFiles(checkpoint)
    steps = [
        Dense(
            files.tensor(f"{name}.weight").double(),
            files.tensor(f"{name}.bias").double(),
            _activation(activation),
        )
        for name, activation in zip(family_of(checkpoint).classifier, ("Tanh", last), strict=True)
    ]
    return Head(["cls"], steps, dimensions=1)


def _activation(class_path: str) -> Callable[[Tensor], Tensor]:
    name = class_path.rpartition(".")[2]
    if name not in _ACTIVATIONS:
        raise ModelError(
            f"the activation {class_path!r} is unsupported; supported: {', '.join(_ACTIVATIONS)}"
        )
    return _ACTIVATIONS[name]

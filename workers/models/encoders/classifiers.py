"""Loads the head of a sequence classifier, a token classifier or a reward model."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from ..checkpoint import Checkpoint
from ..loading.safetensors import SafetensorsFiles, tensor_names
from ..tensor_names import refuse_mismatch
from .base import ClassifierSpec
from .head import Dense, Head, Step, identity, softmax
from .modules import activation


def check_head_tensor_names(checkpoint: Checkpoint, spec: ClassifierSpec) -> None:
    """Refuse a checkpoint that lacks a tensor of the head, or has another in the head's layers."""
    stored = tensor_names(checkpoint)
    read = {name for layer in spec.layers for name in layer.tensor_names}
    modules = tuple(f"{layer.name}." for layer in spec.layers)
    unread = [name for name in stored - read if name.startswith(modules)]
    refuse_mismatch(checkpoint, read - stored, unread)


def load_head(checkpoint: Checkpoint, spec: ClassifierSpec) -> Head:
    """Return the head that gives the logits, with its weights in float64."""
    config: Any = checkpoint.config
    files = SafetensorsFiles(checkpoint)
    hidden_size = config.hidden_size
    steps: list[Step] = []
    for layer in spec.layers:
        outputs = config.num_labels if layer is spec.layers[-1] else hidden_size
        shape = (outputs, hidden_size) if layer.norm_eps is None else (outputs,)
        weight = files.tensor(f"{layer.name}.weight", shape).to(torch.float64, copy=True)
        bias = None
        if layer.has_bias:
            bias = files.tensor(f"{layer.name}.bias", (outputs,)).to(torch.float64, copy=True)
        if layer.norm_eps is None:
            steps.append(Dense(weight, bias, activation(layer.activation)))
        else:
            norm = partial(F.layer_norm, weight=weight, bias=bias, eps=layer.norm_eps)
            steps.append(partial(norm, normalized_shape=shape))
    pad_token_id = config.pad_token_id if spec.pooling == "lasttoken" else None
    return Head([spec.pooling], steps, config.num_labels, pad_token_id)


def labels(checkpoint: Checkpoint) -> tuple[str, ...]:
    """Return the name of each of the head's outputs."""
    config: Any = checkpoint.config
    named = config.id2label or {}
    return tuple(str(named.get(index, f"LABEL_{index}")) for index in range(config.num_labels))


def probability_function(checkpoint: Checkpoint, named: str | None) -> Step:
    """Return what turns logits into scores, by the loss that the model was trained with.

    `named` is the activation that a sentence-transformers config gives, if any.
    """
    config: Any = checkpoint.config
    problem_type = getattr(config, "problem_type", None)
    if problem_type == "regression":
        return identity
    if problem_type == "multi_label_classification":
        return torch.sigmoid
    if named and not problem_type:
        return activation(named)
    return softmax if config.num_labels > 1 else torch.sigmoid

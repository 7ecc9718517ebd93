"""Loads a checkpoint into transformers' modules, and runs their plain forward pass."""

import re
from collections.abc import Iterable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..checkpoint import Checkpoint, ModelError
from ..loading.safetensors import SafetensorsFiles
from ..tensor_names import refuse_mismatch
from . import flat

# Old checkpoints saved their causal masks and rotary tables.
_SAVED_CONSTANT = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.(inv_freq|(cos|sin)_cached)$")
_LAYER = re.compile(r".*?\.\d+\.")


def load_model(checkpoint: Checkpoint, dtype: torch.dtype) -> PreTrainedModel:
    """Return the model on the host, with weights that map the checkpoint's files where they can.

    Transformers gets tensors and not the folder, so it reads nothing that the version leaves out.
    """
    model_class, config = flat.model_class(deepcopy(checkpoint.config))
    files = SafetensorsFiles(checkpoint)
    loaded: Any = model_class.from_pretrained(
        None,
        config=config,
        state_dict={name: files.find(name) for name in files.files},
        dtype=dtype,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        **flat.PLAIN,
    )
    model, report = loaded
    for name, stored, expected in sorted(report["mismatched_keys"]):
        raise ModelError(
            f"model {checkpoint.name!r}: {name} has the shape {tuple(stored)}, but its config "
            f"implies {tuple(expected)}"
        )
    refuse_mismatch(
        checkpoint, report["missing_keys"], _in_layers(model, report["unexpected_keys"])
    )
    return model.eval().requires_grad_(False)


def _in_layers(model: nn.Module, names: Iterable[str]) -> list[str]:
    """Return the tensors that lie inside a layer that runs. Others, like a draft head, may idle."""
    modules = [f"{name}." for name, _ in model.named_modules()]
    # A checkpoint of the bare decoder lacks the first part of each name.
    known = {*modules, *(name.partition(".")[2] for name in modules)}
    layers = {name: _LAYER.match(name) for name in names if not _SAVED_CONSTANT.search(name)}
    return [name for name, layer in layers.items() if layer and layer[0] in known]


def plain_logits(model: PreTrainedModel, tokens: Tensor) -> Tensor:
    """Return transformers' logits for `[sequences, tokens]`, computed in float32.

    Only the running module's matrices are widened, so the model is never held twice.
    """
    stored: dict[nn.Module, list[tuple[Tensor, Tensor]]] = {}

    def widen(module: nn.Module, _: object) -> None:
        stored[module] = [(weight, weight.data) for weight in module.parameters(recurse=False)]
        for weight, data in stored[module]:
            weight.data = data.float()

    def narrow(module: nn.Module, *_: object) -> None:
        for weight, data in stored.pop(module):
            weight.data = data

    hooks = []
    for module in model.modules():
        hooks += [module.register_forward_pre_hook(widen), module.register_forward_hook(narrow)]
    try:
        with torch.no_grad():
            return model(input_ids=tokens, use_cache=False).logits.float()
    finally:
        for hook in hooks:
            hook.remove()

"""Matches the names of a checkpoint's tensors against those that its model reads.

A missing tensor would stop the load halfway. A tensor inside a layer that nothing reads means that
the checkpoint is not the architecture that its config names, so its answers would be wrong. Tensors
outside the layers that run, such as a draft head's or an unused vision tower's, may stay unread.
"""

import re
from collections.abc import Collection, Iterable, Iterator

from .checkpoint import Checkpoint, GgufCheckpoint, ModelError
from .checkpoint.gguf.names import HARMLESS, fused_into, layer_of, stored_names
from .layers.mixers.attention import SharedKvAttention
from .loading.schemes import CODES
from .loading.source import OUTPUT_LAYER
from .spec import ModelSpec
from .tensor_shapes import check_tensor_shapes, expert_stacks, stored_name_of

# The tensors that a quantised linear layer needs besides its codes, by the name of the codes.
_SCALES = {"qweight": ("scales", "qzeros"), "weight_packed": ("weight_scale",)}
_PARTS_OF_A_MATRIX = (
    *CODES,
    "bias",
    "scales",
    "qzeros",
    "g_idx",
    "weight_g_idx",
    "weight_shape",
    "weight_zero_point",
    "weight_scale",
    "weight_scales",
    "weight_scale_inv",
    "weight_scale_2",
    "weight_global_scale",
)
# Tensors that may stay unread: scales for quantising activations and KV, which each back end does
# in its own way, Transformer Engine's training state, and the rotary tables that old checkpoints
# saved.
NEVER_NEEDED = re.compile(
    r"[._](input|input_global|output|activation|[qkv]|kv|prob)_(scale|zero_point)$"
    r"|_proj\.[kv]_bias$|_quantizer\._amax$|\._extra_state$"
    r"|\.rotary_emb\.(inv_freq|cos_cached|sin_cached)$"
)
_SHOWN_NAMES = 3  # how many names an error message lists


def check_tensor_names(checkpoint: Checkpoint, model: ModelSpec) -> None:
    """Refuse a checkpoint that lacks a tensor of `model`, or has an unread one in a layer.

    Their shapes are checked too. This reads only headers, so no weight need have been downloaded.
    """
    if isinstance(checkpoint, GgufCheckpoint):
        missing, unread = _match_gguf(checkpoint, model)
    else:
        missing, unread = _match_safetensors(set(checkpoint.tensor_headers()), model)
    refuse_mismatch(checkpoint, missing, unread)
    check_tensor_shapes(checkpoint, model)


def refuse_mismatch(
    checkpoint: Checkpoint, missing: Collection[str], unread: Collection[str]
) -> None:
    """Raise a `ModelError` that names the `missing` tensors, or else the `unread` ones."""
    if missing:
        raise ModelError(f"model {checkpoint.name!r} lacks the tensor {_listed(missing)}")
    if unread:
        raise ModelError(
            f"model {checkpoint.name!r} has the tensor {_listed(unread)}, which the architecture "
            f"{checkpoint.raw_config.get('model_type')!r} does not use, so its answers would be "
            "wrong"
        )


def _listed(names: Iterable[str]) -> str:
    ordered = sorted(names)
    more = len(ordered) - _SHOWN_NAMES
    return ", ".join(ordered[:_SHOWN_NAMES]) + (f" and {more:,} more" if more > 0 else "")


def _match_safetensors(stored: set[str], model: ModelSpec) -> tuple[list[str], list[str]]:
    """Return the names that the checkpoint lacks, and those that the model would not read."""
    stored_name = stored_name_of(stored, model)
    prefix = stored_name("")
    output_layer = stored_name(OUTPUT_LAYER)
    stacks = {stack.name: stack for stack in expert_stacks(model)}
    matrices: list[str] = []  # without `.weight`
    missing: list[str] = []
    read: set[str] = set()
    for name, shape in model.weight_shapes().items():
        full_name = prefix + name
        stack = stacks.get(name)
        if stack and stack.parts and full_name not in stored:  # a tensor for each expert
            matrices += [
                prefix + part for expert in range(stack.count) for part in stack.unstacked(expert)
            ]
        elif stack:
            read.update(full_name + part.removeprefix("weight") for part in _PARTS_OF_A_MATRIX)
            read.add(f"{full_name}_bias")
            if not any(full_name + codes.removeprefix("weight") in stored for codes in CODES):
                missing.append(full_name)
        elif len(shape) == 2:
            is_output = name.startswith(OUTPUT_LAYER)
            matrices.append(output_layer if is_output else full_name.removesuffix(".weight"))
        else:
            read.add(full_name)
            if full_name not in stored:
                missing.append(full_name)
    if model.embeddings.tied and not _missing_parts(output_layer, stored):
        matrices.remove(prefix + model.embeddings.name)  # either table serves both ends
    missing += [name for matrix in matrices for name in _missing_parts(matrix, stored)]

    known_matrices = set(matrices)
    spare = tuple(f"{prefix}{module}." for module in _spare_modules(model))
    layers = tuple(f"{prefix}layers.{index}." for index in range(len(model.layers)))

    def is_unread(name: str) -> bool:
        module, _, part = name.rpartition(".")
        if name in read or (module in known_matrices and part in _PARTS_OF_A_MATRIX):
            return False
        if name.startswith(spare) or NEVER_NEEDED.search(name):
            return False
        return name.startswith(layers)

    return missing, list(filter(is_unread, stored))


def _missing_parts(matrix: str, stored: set[str]) -> list[str]:
    """Return the tensors that a linear layer needs, in its format, and that are not stored."""
    codes = next((name for name in CODES if f"{matrix}.{name}" in stored), "weight")
    needed = (f"{matrix}.{part}" for part in (codes, *_SCALES.get(codes, ())))
    return [name for name in needed if name not in stored]


def _match_gguf(checkpoint: GgufCheckpoint, model: ModelSpec) -> tuple[list[str], list[str]]:
    """Return the names that the file lacks, and those that the model would not read."""
    file = checkpoint.file
    stacks = {stack.name for stack in expert_stacks(model)}
    missing: list[str] = []
    read: set[str] = set()
    for name, shape in model.weight_shapes().items():
        may_have_bias = len(shape) == 2 or name in stacks
        weight = name.removesuffix(".weight") + ".weight" if may_have_bias else name
        for stored in stored_names(file, weight):
            holder = stored if stored in file.tensors else fused_into(stored)[0]
            if holder not in file.tensors:
                missing.append(stored)
            read.add(holder)
            if may_have_bias:
                read.add(holder.removesuffix(".weight") + ".bias")
    for module in _spare_modules(model):
        read.update(stored_names(file, f"{module}.weight"))
    unread = [
        name
        for name in file.tensors.keys() - read
        if layer_of(name) in range(len(model.layers))
        and name.split(".", 2)[2].removesuffix(".weight") not in HARMLESS
    ]
    return missing, unread


def _spare_modules(model: ModelSpec) -> Iterator[str]:
    """Yield the modules that may be stored though unused.

    Gemma 4's checkpoints keep key and value weights in layers that read another layer's KV.
    """
    for index, layer in enumerate(model.layers):
        if any(isinstance(module, SharedKvAttention) for module in layer.modules()):
            yield from (f"layers.{index}.self_attn.{n}" for n in ("k_proj", "v_proj", "k_norm"))

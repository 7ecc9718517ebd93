"""Compares the shapes in a checkpoint's headers with those that its config implies.

Loading checks every shape again, those of scales included. This finds the same faults in seconds,
before any weight is downloaded.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from math import prod

from .checkpoint import Checkpoint, GgufCheckpoint, ModelError
from .checkpoint.gguf.names import fused_into, stored_names
from .checkpoint.headers import Headers
from .generic.spec import GenericSpec
from .layers.base import Shapes
from .layers.experts import Experts
from .loading.safetensors import decoder_prefix
from .loading.schemes import CODES
from .loading.source import OUTPUT_LAYER, ExpertWeights
from .spec import ModelSpec

_PACKED_BITS = {"U8": 8, "I32": 32}  # the types whose elements may hold several codes
_CODE_BITS = (4, 8)


def check_tensor_shapes(checkpoint: Checkpoint, model: ModelSpec) -> None:
    """Refuse a checkpoint in which a tensor of `model` has another shape than its config's."""
    if isinstance(checkpoint, GgufCheckpoint):
        _check_gguf(checkpoint, model)
    elif isinstance(model, GenericSpec):
        _check_generic(checkpoint, model)
    else:
        headers = checkpoint.tensor_headers()
        check_shapes(checkpoint, headers, _expected_shapes(checkpoint, headers, model))


def check_shapes(checkpoint: Checkpoint, headers: Headers, expected: Shapes) -> None:
    """Compare those of the `expected` tensors that are stored, as floats or as quantised codes."""
    for name, shape in expected.items():
        # A stack of experts has no `.weight` in its name.
        stem, separator = (name[:-7], ".") if name.endswith(".weight") else (name, "")
        forms = (codes if separator else codes.removeprefix("weight") for codes in CODES)
        for stored in filter(headers.__contains__, (stem + separator + form for form in forms)):
            dtype, found = headers[stored]
            if dtype in _PACKED_BITS:
                fits = any(_holds(found, _PACKED_BITS[dtype] // bits, shape) for bits in _CODE_BITS)
            else:
                fits = found == shape
            if not fits:
                _refuse(checkpoint, stored, found, shape)


def stored_name_of(stored: Collection[str], model: ModelSpec) -> Callable[[str], str]:
    """Return a function from the decoder's name for a tensor to its name among `stored`."""
    prefix = decoder_prefix(stored, model.embeddings.name, usual="model.")
    output_prefix = decoder_prefix(stored, OUTPUT_LAYER, usual="")
    return lambda name: (output_prefix if name.startswith(OUTPUT_LAYER) else prefix) + name


def expert_stacks(model: ModelSpec) -> Iterator[ExpertWeights]:
    """Yield the stacked weights of each layer of experts."""
    for module in model.modules():
        if isinstance(module, Experts):
            yield from (module.up, module.down)


def _holds(packed: tuple[int, ...], codes_in_each: int, shape: tuple[int, ...]) -> bool:
    """Return whether a packed tensor has a code for each weight. Its rows may be padded."""
    padding = prod(packed) * codes_in_each - prod(shape)
    return 0 <= padding < codes_in_each * prod(shape[:-1])


def _expected_shapes(checkpoint: Checkpoint, headers: Headers, model: ModelSpec) -> Shapes:
    """Return the shapes of a native model's tensors, by their names in the checkpoint."""
    stored_name = stored_name_of(headers, model)
    shapes = model.weight_shapes()
    for stack in expert_stacks(model):
        for expert in range(stack.count if stack.parts else 0):
            parts = stack.unstacked(expert).items()
            shapes |= {f"{name}.weight": (outputs, stack.inputs) for name, outputs in parts}
        transposed = stack.count, stack.inputs, stack.outputs
        if (header := headers.get(stored_name(stack.name))) and header.shape == transposed:
            shapes[stack.name] = transposed
    # A draft model's description has its target's vocabulary, and any table may have spare rows.
    vocabulary = checkpoint.config.get_text_config().vocab_size
    for name in model.embeddings.weight_shapes():
        header = headers.get(stored_name(name))
        rows = header.shape[0] if header and header.shape else 0
        shapes[name] = max(vocabulary, rows), model.hidden_size
    matrices = {name: shape for name, shape in shapes.items() if len(shape) == 2}
    biases = {name.replace(".weight", ".bias"): shape[:1] for name, shape in matrices.items()}
    return {stored_name(name): shape for name, shape in (biases | shapes).items()}


def _check_generic(checkpoint: Checkpoint, model: GenericSpec) -> None:
    """Compare the tensors that transformers does not rename as it loads. It may transpose them."""
    headers = checkpoint.tensor_headers()
    for name, shape in model.weight_shapes().items():
        # A checkpoint of the bare decoder lacks the first part of each name.
        stored = name if name in headers else name.partition(".")[2]
        if stored in headers and sorted(headers[stored].shape) != sorted(shape):
            _refuse(checkpoint, stored, headers[stored].shape, shape)


def _check_gguf(checkpoint: GgufCheckpoint, model: ModelSpec) -> None:
    """Compare numbers of weights, since the converter splits, fuses and reshapes tensors."""
    tensors = checkpoint.file.tensors
    tables = model.embeddings.weight_shapes()
    stacks = {stack.name for stack in expert_stacks(model)}
    expected: Counter[tuple[str, ...]] = Counter()
    for name, shape in model.weight_shapes().items():
        weight = name.removesuffix(".weight") + ".weight" if name in stacks else name
        names = stored_names(checkpoint.file, weight)
        holders = dict.fromkeys(each if each in tensors else fused_into(each)[0] for each in names)
        if holders.keys() <= tensors.keys():
            is_table = name in tables or "embed_tokens" in name
            rows = tensors[next(iter(holders))].shape[0] if is_table else shape[0]
            expected[tuple(holders)] += rows * prod(shape[1:])
    for group, count in expected.items():
        if (found := sum(tensors[name].weights for name in group)) != count:
            raise ModelError(
                f"model {checkpoint.name!r}: {' and '.join(group)} has the shape "
                f"{tensors[group[0]].shape}, or {found:,} weights, but its keys imply {count:,}"
            )


def _refuse(
    checkpoint: Checkpoint, name: str, found: tuple[int, ...], expected: tuple[int, ...]
) -> None:
    raise ModelError(
        f"model {checkpoint.name!r}: {name} has the shape {found}, but its config implies "
        f"{expected}"
    )

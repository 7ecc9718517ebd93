"""Chooses the operations to check, and their shapes."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import torch

from ....kernels.experts import ClippedSwiglu, Routing
from ....kernels.interface import EVERYWHERE, AttentionWindow, Heads
from ....kernels.linear import Activation
from ....kernels.quantised import E4M3, Codes, Factor, Fp8Activations, counting
from ....kernels.recurrent import Recurrence
from ...models.generic.spec import GenericSpec
from ...models.layers.experts import Experts
from ...models.layers.linear import Linear
from ...models.layers.mixers.attention import Attention
from ...models.layers.mixers.latent import LatentAttention
from ...models.layers.mlp import GatedMlp
from ...models.spec import ModelSpec
from . import operations, small_operations
from .operands import Launch, Operands

_ROWS = (1, 130)  # a decoding step, and a prefill that ends in a partial tile
_MAX_WEIGHTS = 1 << 24  # a larger matrix loses outputs, so that the reference stays quick
_QUANTISED_OUTPUTS = 256
_CONTEXTS = (600, 90, 33)
_CHUNKS = {"decoding": (1, 1, 1), "mixed": (1, 70, 3)}
_RECURRENT_TOKENS = (19, 83)  # The second is long enough to be scanned by chunks.
_EXPANDED_SIZE = 128  # of a latent layer's heads
_WINDOW = 40  # stands in for any window, since the contexts must be longer than it


@dataclass(frozen=True)
class Case:
    """One operation at one shape."""

    operation: str  # the method of `Kernels`
    shape: str
    build: Callable[[Operands], Launch]
    quantised: bool = False

    @property
    def name(self) -> str:
        return f"{self.operation} ({self.shape})"


def default_cases() -> list[Case]:
    """Return the cases for no model in particular, at the sizes of a small one."""
    width = 1024
    codes = torch.zeros(1, width, dtype=torch.uint8)
    scales = (Factor(torch.full((1, width // 32), 2**-7, dtype=torch.float16), 32),)
    formats = [Codes(codes, table, scales) for table in (counting(4, 8), E4M3)]
    row_scales = (Factor(torch.full((1, 1), 2**-12), width),)
    formats.append(Codes(codes, E4M3, row_scales, activations=Fp8Activations()))
    return _distinct(
        [
            *_common(width, 32000, adapters=True),
            *_linear(4 * width, width),
            *_quantised(formats, width, experts=True),
            _activate("silu", 4 * width),
            *_attention(Heads(8, 2, 128)),
            *_attention(Heads(8, 1, 576, latent=512)),
            _expanded(Heads(8, 1, 576, latent=512), _EXPANDED_SIZE, _EXPANDED_SIZE),
            *_experts(Routing(64, 4), width, 1024, 512, "silu"),
            *_recur(Recurrence("delta", 2, 4, 128, 128, 4)),
            *_recur(Recurrence("mamba2", 1, 4, 128, 64, 4)),
            *encoder_cases(width, Heads(16, 16, 64)),
        ]
    )


def encoder_cases(width: int, heads: Heads) -> list[Case]:
    """Return the cases for an encoder of this width."""
    windows = {"": EVERYWHERE, ", window": AttentionWindow(_WINDOW, _WINDOW)}
    attend = small_operations.segment_attention
    return [
        _case("embed", f"width {width}", operations.embed, width),
        _case("layer_norm", f"width {width}", small_operations.layer_norm, width),
        _case("rms_norm", f"width {width}", operations.rms_norm, width),
        _case("add_scaled", f"width {width}", small_operations.add_scaled, width),
        *_linear(4 * width, width),
        _activate("gelu", 4 * width),
        *(
            _case("segment_attention", _head_shape(heads) + name, attend, heads, window)
            for name, window in windows.items()
        ),
    ]


def model_cases(model: ModelSpec, adapters: bool, formats: Iterable[Codes] = ()) -> list[Case]:
    """Return the cases at a model's shapes. `formats` has a row of each quantised weight's kind."""
    if isinstance(model, GenericSpec):  # Its layers are transformers', which do not list shapes.
        return default_cases()
    cases = [
        *_common(model.hidden_size, model.vocabulary, adapters),
        *_quantised(formats, model.hidden_size, model.has_experts),
    ]
    for module in model.modules():
        if isinstance(module, Linear):
            cases += _linear(len(module.held_rows()), module.inputs)
        elif isinstance(module, GatedMlp):
            cases.append(_activate(module.activation, module.gate_up.width // 2))
        elif isinstance(module, Attention):
            window = _WINDOW if module.window else None
            cases += _attention(module.heads, window, bool(module.sinks), module.soft_cap)
            expansion = module.expansion if isinstance(module, LatentAttention) else None
            if expansion and expansion.key_size <= expansion.latent:
                cases.append(_expanded(module.heads, expansion.key_size, expansion.value_size))
        elif isinstance(module, Experts):
            sizes = module.up.inputs, module.up.outputs, module.down.inputs
            cases += _experts(module.router.routing, *sizes, module.activation)
        elif recurrence := getattr(module, "recurrence", None):
            cases += _recur(recurrence)
    return _distinct(cases)


def _distinct(cases: Iterable[Case]) -> list[Case]:
    return list({case.name: case for case in cases}.values())


def _case(operation: str, shape: str, build: Callable[..., Launch], *arguments: object) -> Case:
    return Case(operation, shape, lambda make: build(make, *arguments))


def _common(width: int, vocabulary: int, adapters: bool) -> Iterator[Case]:
    outputs = _fewer_outputs(vocabulary, width)
    logits = 4, outputs, width, None, torch.float32
    yield _case("embed", f"width {width}", operations.embed, width)
    yield _case("rms_norm", f"width {width}", operations.rms_norm, width)
    yield _case("add_scaled", f"width {width}", small_operations.add_scaled, width)
    yield _case("soft_cap", f"vocabulary {vocabulary}", small_operations.soft_cap, vocabulary)
    yield _case("linear", f"4 x {width} to {outputs} logits", operations.linear, *logits)
    yield _case("sample", f"vocabulary {vocabulary}", operations.sample, vocabulary)
    yield _case("logprobs", f"vocabulary {vocabulary}", operations.logprobs, vocabulary)
    yield _case("copy_blocks", "256 values a token", operations.copy_blocks, 256)
    if adapters:
        yield _case("add_lora", f"width {width}", operations.add_lora, width)


def _fewer_outputs(outputs: int, inputs: int) -> int:
    return min(outputs, max(1, _MAX_WEIGHTS // inputs // 128) * 128)


def _linear(outputs: int, inputs: int) -> Iterator[Case]:
    outputs = _fewer_outputs(outputs, inputs)
    for rows in _ROWS:
        shape = f"{rows} x {inputs} to {outputs}"
        yield _case("linear", shape, operations.linear, rows, outputs, inputs)


def _quantised(formats: Iterable[Codes], width: int, experts: bool) -> Iterator[Case]:
    for number, like in enumerate(formats, 1):
        inputs = like.codes.shape[1]
        build = partial(operations.linear, outputs=_QUANTISED_OUTPUTS, inputs=inputs, like=like)
        contract = partial(operations.quantised_experts, outputs=_QUANTISED_OUTPUTS, like=like)
        form = f"{like.bits}-bit format {number}"
        for rows in _ROWS:
            shape = f"{rows} x {inputs}, {form}"
            yield Case("linear", shape, partial(build, rows=rows), quantised=True)
            if experts:
                yield Case("contract_experts", shape, partial(contract, rows=rows), quantised=True)
        if inputs == width:
            yield _case("embed", f"width {width}, {form}", operations.embed, width, like)


def _activate(kind: Activation, width: int) -> Case:
    return _case("activate", f"{kind}, width {width}", operations.activate, kind, width)


def _attention(
    heads: Heads, window: int | None = None, has_sinks: bool = False, soft_cap: float | None = None
) -> Iterator[Case]:
    shape = _head_shape(heads)
    yield _case("rotate_and_store", shape, operations.rotate, heads)
    yield _case("gate_heads", shape, small_operations.gate_heads, heads)
    if heads.latent:
        sizes = heads.queries, heads.latent, _EXPANDED_SIZE
        yield _case("linear_heads", shape, small_operations.linear_heads, *sizes)
    else:
        yield _case("rotate_and_store", f"{shape}, norms", small_operations.head_norms, heads)
    options = {"latent": heads.latent, "window": window, "sinks": has_sinks, "soft cap": soft_cap}
    shape = ", ".join([shape, *(name for name, value in options.items() if value)])
    for step, chunks in _CHUNKS.items():
        arguments = heads, chunks, _CONTEXTS, window, has_sinks, soft_cap
        yield _case("paged_attention", f"{step}, {shape}", operations.attention, *arguments)


def _expanded(heads: Heads, key_size: int, value_size: int) -> Case:
    shape = f"{_head_shape(heads)}, to {key_size} and {value_size}"
    arguments = heads, _CHUNKS["mixed"], _CONTEXTS, key_size, value_size
    return _case("expanded_attention", shape, operations.expanded_attention, *arguments)


def _head_shape(heads: Heads) -> str:
    return f"{heads.queries}/{heads.kv} heads of {heads.size}"


def _experts(
    routing: Routing,
    width: int,
    up_outputs: int,
    inner_size: int,
    activation: Activation | ClippedSwiglu,
) -> Iterator[Case]:
    yield _case("route", f"{routing.chosen} of {routing.experts}", operations.route, routing)
    yield _case("add_routed", f"width {width}", small_operations.add_routed, width)
    inner = _fewer_outputs(inner_size, 4 * width)
    for rows in _ROWS:
        arguments = rows, width, up_outputs // inner_size * inner, inner, activation
        shape = f"{rows} x {width}, inner size {inner}"
        yield _case("mix_experts", shape, operations.mix_experts, *arguments)


def _recur(shape: Recurrence) -> Iterator[Case]:
    name = f"{shape.rule}, {shape.channels} channels"
    for tokens in _RECURRENT_TOKENS:
        yield _case("recur", f"{tokens} tokens, {name}", operations.recur, shape, tokens)
    if shape.heads:
        arguments = shape.heads, shape.value_size, shape.rule == "mamba2"
        yield _case("gated_norm", name, small_operations.gated_norm, *arguments)

"""The CPU back end. Each method lists its arguments in the order of its struct in `csrc/`."""

import ctypes
from collections.abc import Callable
from dataclasses import fields
from typing import Any, get_args

import torch
from torch import Tensor

from ..interface import (
    EVERYWHERE,
    AttentionWindow,
    HeadNorms,
    Heads,
    Kernels,
    LoraBank,
    PagedKV,
    Rotation,
)
from ..linear import Activation, Matrix, Stack
from ..quantised import Quantised, Weight
from ..sampling import Logprobs, SamplerOutput, SamplingMetadata, Strategy
from .arguments import by_head, ints, of_bank, of_cache, of_heads, of_matrix, rows
from .build import compiler, instruction_sets, load_library, load_quantised_library
from .experts import CpuExperts
from .launcher import Launcher
from .memory import Arena, release
from .quantised import PlainFormat, pack_parts
from .recurrent import CpuRecurrent

_WEIGHT_TYPES = {torch.bfloat16: "BFloat16", torch.float16: "Float16", torch.float32: "float"}
_CACHE_TYPES = _WEIGHT_TYPES | {torch.int8: "ScaledByte"}
_SAMPLING_FIELDS = [field.name for field in fields(SamplingMetadata)]


def _default_cache_dtype(weight_dtype: torch.dtype, round_inputs: bool) -> torch.dtype:
    """Return float16, which is the finer 16-bit type, unless attention can multiply bfloat16."""
    if weight_dtype == torch.float32:
        return torch.float32
    if round_inputs and weight_dtype == torch.bfloat16 and "avx512bf16" in instruction_sets():
        return torch.bfloat16
    return torch.float16


class CpuKernels(CpuExperts, CpuRecurrent, Kernels):
    """Launches the C++ kernels. `Kernels` documents what each operation does."""

    name = "cpu"
    cache_order = "head,page,vk"
    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(
        self,
        weight_dtype: torch.dtype,
        threads: int,
        round_inputs: bool = False,
        cache_dtype: torch.dtype | None = None,
    ) -> None:
        """Load the library for these types, compiling it if it is not cached.

        `round_inputs` asks for bfloat16 matmuls. Afterwards `rounds_inputs` says whether the CPU
        and the weights' type allow them. If so, attention over a bfloat16 cache uses them too, and
        Q4_K, Q6_K and Q8_0 weights take the layouts of `csrc/quantised/blocks.h`.
        """
        if weight_dtype not in _WEIGHT_TYPES:
            raise ValueError(f"weight_dtype is {weight_dtype}; use one of {list(_WEIGHT_TYPES)}")
        if threads < 1:
            raise ValueError(f"threads is {threads}; use at least 1")
        self.weight_dtype = weight_dtype
        self.cache_dtype = cache_dtype or _default_cache_dtype(weight_dtype, round_inputs)
        cache_type = _CACHE_TYPES[self.cache_dtype]
        library = load_library(_WEIGHT_TYPES[weight_dtype], round_inputs, cache_type)
        self.panel_width = ctypes.c_int64.in_dll(library, "panel_width").value
        self._row_inputs = ctypes.c_int64.in_dll(library, "panel_row_inputs").value
        self.rounds_inputs = self._row_inputs > 1
        if self.rounds_inputs and self.cache_dtype == torch.bfloat16:
            self.cache_order += ",pairs"
        self._page_tokens = ctypes.c_int64.in_dll(library, "page_tokens").value
        self.launcher = Launcher(library, threads)
        self._launch = self.launcher.launch
        self._weights = Arena()
        self._compiler = compiler()

    @property
    def matmul_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.rounds_inputs else self.dtype

    @property
    def instruction_set(self) -> str:
        return " ".join(instruction_sets()) or "portable"

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        outputs, inputs = weight.shape
        if bias is not None:
            bias = torch.nn.functional.pad(bias.detach().float(), (0, -outputs % self.panel_width))
        width = self.panel_width
        depth = inputs + -inputs % self._row_inputs
        if isinstance(weight, Quantised):
            panel_bytes = depth * width * self.weight_dtype.itemsize
            plain = PlainFormat(panel_bytes, inputs + -inputs % 16, self._pack_plain)
            library = load_quantised_library(*self._compiler)
            return pack_parts(weight, bias, library, plain, self._weights, self.rounds_inputs)
        data = self._weights.zeros((-(-outputs // width), depth, width), self.weight_dtype)
        self._pack_plain(weight, data)
        return Matrix(data, bias, outputs, inputs)

    def _pack_plain(self, weight: Tensor, data: Tensor) -> None:
        matrix = Matrix(data, None, *weight.shape)
        self._launch("pack", weight.to(self.weight_dtype).contiguous(), *of_matrix(matrix))

    def allocate_cache(self, levels: int, blocks: int, block_size: int, values: int) -> Tensor:
        if block_size % self._page_tokens:
            raise ValueError(f"block_size is {block_size}; use a multiple of {self._page_tokens}")
        return Arena().zeros((levels, blocks, block_size * values), self.cache_dtype)

    def clear_cache(self, cache: Tensor) -> None:
        release(cache)

    def record(self, launches: Callable[[], None]) -> Callable[[], None]:
        return self.launcher.record(launches)

    def call(self, work: Callable[[], object]) -> None:
        self.launcher.call(work)

    def embed(self, tokens: Tensor, table: Matrix, scale: float, out: Tensor) -> None:
        self._launch(
            "embed", ints(tokens), len(tokens), *of_matrix(table), float(scale), *rows(out)
        )

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        assert out.shape == (x.shape[0], matrix.outputs) and x.shape[1] == matrix.inputs
        self._launch("linear", *rows(x), x.shape[0], *of_matrix(matrix), *rows(out))

    def linear_heads(self, x: Tensor, matrices: Stack, out: Tensor) -> None:
        self._launch("linear_heads", *by_head(x), *by_head(out), *x.shape[:2], matrices.data)

    def add_lora(self, x: Tensor, bank: LoraBank, slots: Tensor, out: Tensor) -> None:
        adapters = (*of_bank(bank.down), *of_bank(bank.up), ints(bank.ranks), ints(slots))
        self._launch("add_lora", *rows(x), *x.shape, *adapters, *rows(out), out.shape[1])

    def rms_norm(
        self, x: Tensor, weight: Tensor, eps: float, out: Tensor, residual: Tensor | None = None
    ) -> None:
        tensors = (*rows(x), *rows(residual), *rows(out))
        self._launch("rms_norm", *tensors, *x.shape, weight, float(eps))

    def layer_norm(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: float,
        out: Tensor,
        residual: Tensor | None = None,
    ) -> None:
        tensors = (*rows(x), *rows(residual), *rows(out))
        self._launch("layer_norm", *tensors, *x.shape, weight, bias, float(eps))

    def activate(self, x: Tensor, kind: Activation, out: Tensor, up: Tensor | None = None) -> None:
        tensors = (*rows(x), *rows(up), *rows(out))
        self._launch("activate", *tensors, *x.shape, get_args(Activation).index(kind))

    def add_scaled(
        self, x: Tensor, x_scale: float, out: Tensor, y: Tensor | None = None, y_scale: float = 1.0
    ) -> None:
        tensors = (*rows(x), *rows(y), *rows(out))
        self._launch("add_scaled", *tensors, *x.shape, float(x_scale), float(y_scale))

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        self._launch("soft_cap", *rows(logits), *logits.shape, float(cap))

    def copy_heads(self, x: Tensor, out: Tensor) -> None:
        self._launch("copy_heads", *by_head(x), *by_head(out), *x.shape)

    def gate_heads(self, gates: Tensor, out: Tensor) -> None:
        self._launch("gate_heads", *by_head(gates), *by_head(out), *gates.shape)

    def rotate_and_store(
        self,
        qkv: Tensor,
        heads: Heads,
        positions: Tensor,
        rotation: Rotation,
        cache: Tensor | None,
        pages: PagedKV | None,
        norms: HeadNorms | None = None,
    ) -> None:
        tokens = (*rows(qkv), qkv.shape[0], ints(positions), pages and ints(pages.slots))
        rotary = (*rows(rotation.table), rotation.pairs, rotation.neighbours, rotation.query_scales)
        scales = (norms.query, norms.key, norms.value, float(norms.eps)) if norms else (None,) * 4
        store = of_cache(cache, pages, heads)
        self._launch("rotate_and_store", *tokens, *rotary, *scales, *store)

    def paged_attention(
        self,
        queries: Tensor,
        heads: Heads,
        scale: float,
        cache: Tensor,
        pages: PagedKV,
        out: Tensor,
        sinks: Tensor | None = None,
        soft_cap: float | None = None,
    ) -> None:
        tensors = (*rows(queries), *rows(out), *of_cache(cache, pages, heads))
        sequences = map(ints, (pages.starts, pages.lengths, pages.table_starts, pages.tables))
        options = (pages.lengths.shape[0], pages.window, float(scale), sinks, pages.lookahead)
        limits = (float(soft_cap or 0), pages.first)
        self._launch("paged_attention", *tensors, *sequences, *options, *limits)

    def indexable(self, tensor: Tensor) -> Any:
        return tensor.numpy()

    def shift_features(self, features: Tensor, tails: Tensor, pages: PagedKV, out: Tensor) -> None:
        tensors = (*rows(features), *rows(tails), *rows(out), features.shape[1])
        sequences = map(ints, (pages.starts, pages.lengths, pages.table_starts, pages.tables))
        self._launch("shift_features", *tensors, *sequences, len(pages.lengths), pages.block_size)

    def segment_attention(
        self,
        qkv: Tensor,
        heads: Heads,
        scale: float,
        starts: Tensor,
        out: Tensor,
        window: AttentionWindow = EVERYWHERE,
    ) -> None:
        tensors = (*rows(qkv), *rows(out), *of_heads(heads))
        centred = None if window.bias is None else window.bias[:, window.bias.shape[1] // 2 :]
        options = (float(scale), window.before, window.after, *rows(centred))
        self._launch("segment_attention", *tensors, ints(starts), len(starts) - 1, *options)

    def copy_blocks(self, cache: Tensor, pairs: Tensor) -> None:
        layer_bytes, block_bytes = (step * cache.itemsize for step in cache.stride()[:2])
        blocks = (cache, len(cache), layer_bytes, block_bytes)
        self._launch("copy_blocks", *blocks, ints(pairs), len(pairs))

    def sample(
        self,
        logits: Tensor,
        metadata: SamplingMetadata,
        strategy: Strategy,
        window: int,
        out: SamplerOutput,
    ) -> None:
        parameters = [getattr(metadata, name) for name in _SAMPLING_FIELDS]
        options = (metadata.starts.shape[0] - 1, int(strategy), window)
        results = (out.tokens, out.counts, out.tokens.shape[0])
        self._launch("sample", *rows(logits), logits.shape[1], *parameters, *options, *results)

    def logprobs(self, logits: Tensor, tokens: Tensor, counts: Tensor, out: Logprobs) -> None:
        asked = (*rows(logits), *logits.shape, ints(tokens), ints(counts))
        top_tokens = (out.top_tokens, out.top_tokens.stride(0))
        self._launch("logprobs", *asked, out.chosen, *top_tokens, *rows(out.top_values))

    def process_logits(
        self, logits: Tensor, metadata: SamplingMetadata, strategy: Strategy, out: Tensor
    ) -> None:
        parameters = [getattr(metadata, name) for name in _SAMPLING_FIELDS]
        options = (metadata.starts.shape[0] - 1, int(strategy), *rows(out))
        self._launch("process_logits", *rows(logits), logits.shape[1], *parameters, *options)

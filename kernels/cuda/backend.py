"""The CUDA back end. Weights, activations and cache have one type; sums and logits are float32.

With float32 as that type nothing is rounded to 16 bits, and nothing uses the tensor cores.

Matmuls, attention, adapters and the recurrent scan order their sums to suit the batch, unless
`batch_invariant` is set. Every other kernel sums in one order anyway.
"""

from collections.abc import Callable, Sequence
from math import gcd

import torch
from torch import Tensor

from ..interface import (
    EVERYWHERE,
    AttentionWindow,
    BackendUnavailable,
    HeadNorms,
    Heads,
    Kernels,
    LoraBank,
    PagedKV,
    Rotation,
)
from ..linear import Activation, Matrix, Stack
from ..quantised import Codes, Quantised, Weight
from ..sampling import Logprobs, SamplerOutput, SamplingMetadata, Strategy
from . import lora
from .attention import expanded
from .attention import launch as attention
from .attention.problem import Problem
from .experts import CudaExperts
from .gpu import Gpu
from .matmul import layouts
from .matmul import ways as matmul
from .matmul.launch import Gating
from .programs import ACTIVATIONS, SURVEY_WORDS, layer_program, sampling_program
from .raw import RawKernel, load_program
from .recurrent.launch import CudaRecurrent

_WARP = 32
_PACK_BYTES = 16
_ELEMENTWISE_THREADS = 128
_LEAST_SLICE = 2048  # of a row of logits, for a block of survey.cu
_SLICE_THREADS = 256
_SCORES_PER_THREAD = 16  # a thread takes at least this many, and more once its block is full


class CudaKernels(CudaExperts, CudaRecurrent, Kernels):
    """Launches the CUDA kernels. `Kernels` documents what each operation does."""

    name = "cuda"
    cache_order = "kv,head,token"

    def __init__(
        self,
        weight_dtype: torch.dtype,
        gpu: Gpu | None = None,
        cache_dtype: torch.dtype | None = None,
        batch_invariant: bool = False,
    ) -> None:
        if cache_dtype not in (None, weight_dtype, torch.int8):
            raise BackendUnavailable(
                f"kv_cache_dtype is {cache_dtype}, but on CUDA it must be auto, int8 or the "
                f"weights' own {weight_dtype}"
            )
        self.gpu = gpu or Gpu()
        self.device = self.gpu.device
        self.dtype = self.weight_dtype = weight_dtype
        self.cache_dtype = cache_dtype or weight_dtype
        self.batch_invariant = batch_invariant
        self._sampling = load_program(self.gpu, sampling_program(), torch.float32)
        self._layers: dict[int, dict[str, RawKernel]] = {}  # keyed by the elements in a pack
        # One row of each kind of quantised weight that has been packed, for the self-test.
        self.packed_formats: dict[str, Codes] = {}

    @property
    def version(self) -> str:
        suffix = ", batch invariant" if self.batch_invariant else ""
        return super().version + suffix

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        def moved(tensor: Tensor) -> Tensor:
            return torch.empty(tensor.shape, dtype=self.dtype, device=self.device).copy_(tensor)

        bias = None if bias is None else moved(bias)
        if isinstance(weight, Quantised):
            samples = [part.sample for part in weight.parts if isinstance(part.sample, Codes)]
            for sample in samples:
                self.packed_formats.setdefault(_format_name(sample), sample)
            if samples:
                return layouts.pack(weight, bias, self.dtype, self.device)
            weight = weight.dequantised()
        return Matrix(moved(weight), bias, *weight.shape)

    def allocate_cache(self, levels: int, blocks: int, block_size: int, values: int) -> Tensor:
        return self.gpu.empty(levels, blocks, block_size * values, dtype=self.cache_dtype)

    def record(self, launches: Callable[[], None]) -> Callable[[], None]:
        return self.gpu.capture(launches)

    def release_recordings(self) -> None:
        self.gpu.release_graphs()

    def embed(self, tokens: Tensor, table: Matrix, scale: float, out: Tensor) -> None:
        if isinstance(table, layouts.PackedMatrix):
            if len(out):
                matmul.embed(self.gpu, tokens, table, scale, out)
            return
        width = table.inputs
        kernel, packs = self._layer_kernel("embed", width, table.data, out)
        kernel((len(out),), _threads(packs), tokens, table.data, scale, out, width)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        if len(x):
            matmul.linear(self.gpu, x, matrix, out, self.batch_invariant)

    def gated_mlp(
        self, x: Tensor, gate_up: Matrix, kind: Activation, down: Matrix, inner: Tensor, out: Tensor
    ) -> None:
        gate, up = inner.chunk(2, 1)
        fuses = len(x) > 0 and not self.batch_invariant
        if not (fuses and matmul.expand(self.gpu, x, gate_up, kind, gate)):
            self.linear(x, gate_up, inner)
            if fuses and matmul.contract(self.gpu, Gating(inner, kind), down, out):
                return
            self.activate(gate, kind, gate, up)
        self.linear(gate, down, out)

    def linear_heads(self, x: Tensor, matrices: Stack, out: Tensor) -> None:
        if not len(x):
            return
        if self.batch_invariant:
            matmul.linear_heads(self.gpu, x, matrices, out)
        else:
            self.gpu.batched_matmul(x.transpose(0, 1), matrices.data.mT, out.transpose(0, 1))

    def add_lora(self, x: Tensor, bank: LoraBank, slots: Tensor, out: Tensor) -> None:
        self.add_loras(x, [bank], slots, [out])

    def add_loras(
        self, x: Tensor, banks: Sequence[LoraBank], slots: Tensor, outs: Sequence[Tensor]
    ) -> None:
        lora.add_loras(self.gpu, x, banks, slots, outs, self.batch_invariant)

    def rms_norm(
        self, x: Tensor, weight: Tensor, eps: float, out: Tensor, residual: Tensor | None = None
    ) -> None:
        tokens, width = x.shape
        kernel, packs = self._layer_kernel("rms_norm", width, x, residual, weight, out)
        kernel((tokens,), _threads(packs), x, residual, weight, eps, out, width)

    def layer_norm(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: float,
        out: Tensor,
        residual: Tensor | None = None,
    ) -> None:
        tokens, width = x.shape
        kernel, packs = self._layer_kernel("layer_norm", width, x, residual, weight, bias, out)
        kernel((tokens,), _threads(packs), x, residual, weight, bias, eps, out, width)

    def activate(self, x: Tensor, kind: Activation, out: Tensor, up: Tensor | None = None) -> None:
        tokens, width = x.shape
        kernel, packs = self._layer_kernel("activate", width, x, up, out)
        threads = _threads(packs, 256)
        kernel((tokens, -(-packs // threads)), threads, x, ACTIVATIONS.index(kind), up, out, width)

    def add_scaled(
        self, x: Tensor, x_scale: float, out: Tensor, y: Tensor | None = None, y_scale: float = 1.0
    ) -> None:
        tokens, width = x.shape
        kernel, packs = self._layer_kernel("add_scaled", width, x, y, out)
        kernel(
            _elementwise_grid(tokens, packs),
            _ELEMENTWISE_THREADS,
            x,
            x_scale,
            y,
            y_scale,
            out,
            width,
        )

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        rows, width = logits.shape
        kernel, _ = self._layer_kernel("soft_cap", 0)
        kernel(_elementwise_grid(rows, width), _ELEMENTWISE_THREADS, logits, cap, width)

    def copy_heads(self, x: Tensor, out: Tensor) -> None:
        self._map_heads(x, out, gates=False)

    def gate_heads(self, gates: Tensor, out: Tensor) -> None:
        self._map_heads(gates, out, gates=True)

    def _map_heads(self, x: Tensor, out: Tensor, gates: bool) -> None:
        tokens, heads, size = x.shape
        aligned = gcd(size, x.stride(1), out.stride(1))
        kernel, packs = self._layer_kernel("map_heads", aligned, x, out)
        grid = _elementwise_grid(tokens, heads * size // aligned * packs)
        kernel(grid, _ELEMENTWISE_THREADS, x, x.stride(1), out, out.stride(1), heads, size, gates)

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
        weights = (norms.query, norms.key, norms.value) if norms else (None,) * 3
        # An int8 cache is written by a second launch, which needs each head's largest value.
        float_cache = None if cache is None or cache.dtype == torch.int8 else cache
        aligned = gcd(heads.size // 2, rotation.pairs)
        kernel, packs = self._layer_kernel(
            "rotate_and_store", aligned, qkv, rotation.table, float_cache, *weights
        )
        # The threads that share one head: a power of two, and at most a warp.
        team = min(_WARP, 1 << (heads.size // 2 // aligned * packs - 1).bit_length())
        stored = heads.kv * heads.cached // heads.size
        needed = team * (heads.queries + stored)
        threads = _threads(needed, 128)
        kernel(
            (len(qkv), -(-needed // threads)),
            threads,
            *(qkv, positions, rotation.table, rotation.pairs, rotation.neighbours),
            *(rotation.query_scales, *weights, norms.eps if norms else 0),
            *(float_cache, pages and pages.slots, pages.block_size if pages else 0),
            *(heads.queries, heads.kv, stored, heads.size, team),
        )
        if pages and float_cache is None:
            self._layer_kernel("store_bytes", 0)[0](
                (len(qkv), 2 * heads.kv),
                _WARP,
                *(qkv[:, heads.queries * heads.size :], cache, pages.slots, pages.block_size),
                *(heads.kv, heads.size, heads.latent),
            )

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
        problem = Problem(queries, heads, scale, cache, pages, out, sinks, soft_cap)
        attention.paged_attention(self.gpu, problem, self.batch_invariant)

    def first_expanded(self, heads: Heads, pages: PagedKV) -> int | None:
        if self.batch_invariant or self.dtype == torch.float32:
            return None
        return expanded.first_expanded(heads, pages)

    def expanded_attention(
        self,
        queries: Tensor,
        heads: Heads,
        scale: float,
        cache: Tensor,
        pages: PagedKV,
        first: int,
        expansion: tuple[Stack, Stack],
        out: Tensor,
    ) -> None:
        problem = Problem(queries, heads, scale, cache, pages, out)
        expanded.expanded_attention(self.gpu, problem, first, expansion)

    def segment_attention(
        self,
        qkv: Tensor,
        heads: Heads,
        scale: float,
        starts: Tensor,
        out: Tensor,
        window: AttentionWindow = EVERYWHERE,
    ) -> None:
        attention.segment_attention(self.gpu, qkv, heads, scale, starts, out, window)

    def copy_blocks(self, cache: Tensor, pairs: Tensor) -> None:
        cache = cache.view(self.dtype)
        width = cache.stride(1)
        kernel, packs = self._layer_kernel("copy_blocks", width, cache)
        kernel((len(pairs), len(cache)), _threads(packs), cache, pairs, width)

    def sample(
        self,
        logits: Tensor,
        metadata: SamplingMetadata,
        strategy: Strategy,
        window: int,
        out: SamplerOutput,
    ) -> None:
        num_rows = len(out.tokens)
        num_seqs = len(out.counts)
        vocabulary = logits.shape[1]
        blocks = min(num_rows, self.gpu.processors)
        scratch = self.gpu.empty(blocks, vocabulary)
        winners, standings = self.gpu.empty(2, num_rows, dtype=torch.int32)
        rules = (metadata, num_seqs, int(strategy), window)
        slices = min(_WARP, vocabulary // _LEAST_SLICE)
        surveys = self.gpu.empty(num_rows, SURVEY_WORDS, dtype=torch.int64)
        for name in ("measure_slices", "shortlist_slices", "weigh_slices") if slices else ():
            self._sampling[name](
                (num_rows, slices),
                _SLICE_THREADS,
                *(logits, vocabulary, metadata, num_seqs, int(strategy), surveys),
            )
        self._sampling["sample_rows"](
            (blocks,),
            _threads(vocabulary // _SCORES_PER_THREAD),
            *(logits, vocabulary, num_rows, *rules, surveys, slices),
            *(scratch, winners, standings, out.tokens),
        )
        self._sampling["verify_sequences"](
            (-(-num_seqs // _WARP),),
            _WARP,
            *(*rules, winners, standings, out.tokens, out.counts),
        )

    def logprobs(self, logits: Tensor, tokens: Tensor, counts: Tensor, out: Logprobs) -> None:
        vocabulary = logits.shape[1]
        self._sampling["logprobs"](
            (len(tokens),),
            _threads(vocabulary // _SCORES_PER_THREAD),
            *(logits, vocabulary, tokens, counts, out.chosen, out.top_tokens, out.top_values),
        )

    def _layer_kernel(
        self, name: str, width: int, *tensors: Tensor | None
    ) -> tuple[RawKernel, int]:
        """Return a kernel of the layer program, and the number of packs in `width`.

        A pack is what one thread loads at once: 16 bytes if `width` and all the tensors are aligned
        to that, and otherwise one element.
        """
        offsets = width * self.dtype.itemsize
        for tensor in tensors:
            if tensor is not None:
                offsets |= tensor.data_ptr()
                offsets |= tensor.stride(0) * tensor.itemsize if tensor.ndim > 1 else 0
        pack_size = 1 if offsets % _PACK_BYTES else _PACK_BYTES // self.dtype.itemsize
        if pack_size not in self._layers:
            program = layer_program(self.dtype, pack_size)
            self._layers[pack_size] = load_program(self.gpu, program, self.dtype)
        return self._layers[pack_size][name], width // pack_size


def _format_name(row: Codes) -> str:
    """Return a name that is equal for rows of one width and format."""
    scales, offsets = (
        [(factor.values.dtype, factor.span, factor.nibbles) for factor in factors]
        for factors in (row.scales, row.offsets)
    )
    options = row.order is None, row.activations and row.activations.static_scale is None
    return f"{row.codes.shape[1]} {hash(row.table)} {scales} {offsets} {options}"


def _elementwise_grid(rows: int, threads: int) -> tuple[int, int]:
    return rows, -(-threads // _ELEMENTWISE_THREADS)


def _threads(wanted: int, limit: int = 1024) -> int:
    """Return a block size of whole warps that covers `wanted` threads, up to `limit`."""
    return min(limit, max(1, -(-wanted // _WARP)) * _WARP)

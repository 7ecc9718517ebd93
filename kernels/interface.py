"""The operations a model and a runner may use. Each back end implements all of them.

Tokens are packed flat, so activations are `[tokens, width]` in `Kernels.dtype`. A row is
contiguous, but a tensor may be a column slice of a wider one. Indices are int32. An operation
writes to tensors that its caller owns and never reads a device value on the host, so a run of
operations can be recorded once and replayed on new contents.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

import torch
from torch import Tensor

from .drafting import DraftingKernels
from .experts import ExpertKernels
from .linear import Activation, Matrix, Stack
from .paged_kv import PagedKV
from .quantised import Weight
from .recurrent import RecurrentKernels
from .sampling import Logprobs, SamplerOutput, SamplingMetadata, Strategy

_SOURCE_SUFFIXES = (".py", ".h", ".cpp", ".cu", ".cuh")
SCALE_BYTES = 8  # an int8 cache keeps two float32 scales for each KV head of a token


class BackendUnavailable(RuntimeError):
    """This machine lacks what a back end needs."""


@dataclass(frozen=True)
class Heads:
    """The numbers of query heads and KV heads in an attention layer, and the size of a head."""

    queries: int
    kv: int
    size: int
    # In latent attention (MLA), the value is the key's last `latent` dimensions and is not cached
    # separately. It is 0 in other layers.
    latent: int = 0

    @property
    def value_size(self) -> int:
        return self.latent or self.size

    @property
    def cached(self) -> int:
        """The number of elements that the cache keeps for one KV head of one token."""
        return self.size if self.latent else 2 * self.size

    @property
    def width(self) -> int:
        """The number of elements in a token's queries, keys and values together."""
        return self.queries * self.size + self.kv * self.cached


@dataclass(frozen=True)
class AttentionWindow:
    """The keys that an encoder's query sees: its own, and this many on each side of it."""

    before: int = 2**30
    after: int = 2**30
    # [query heads, 2n + 1] contiguous float32, where no key is further than n. Column
    # n + key - query is added to the scaled score.
    bias: Tensor | None = None


EVERYWHERE = AttentionWindow()


@dataclass(frozen=True)
class HeadNorms:
    """RMSNorm over each head, applied before the rotation."""

    query: Tensor  # [head size] float32
    key: Tensor | None
    eps: float
    value: Tensor | None = None


@dataclass(frozen=True)
class Rotation:
    """Rotary position embedding for the first r dimensions of each query and key.

    By default dimension i is paired with i + r / 2.
    """

    table: Tensor | None  # [positions, r] float32, cosines and then sines; None for r = 0
    neighbours: bool = False  # pair 2i with 2i + 1 instead
    query_scales: Tensor | None = None  # [positions] float32; each multiplies a whole query

    @property
    def pairs(self) -> int:
        """The number of rotated pairs in a head, which is r / 2."""
        return 0 if self.table is None else self.table.shape[1] // 2


@dataclass(frozen=True)
class LoraBank:
    """The resident LoRA adapters of one projection, in `Kernels.weight_dtype`.

    Each tensor is contiguous. Rows past an adapter's rank are zero.
    """

    down: Tensor  # [slots, max rank, inputs]
    up: Tensor  # [slots, max rank, outputs], scaling included
    ranks: Tensor  # [slots]; 0 when the adapter leaves this projection alone


class Kernels(ExpertKernels, RecurrentKernels, DraftingKernels, ABC):
    """A back end: the torch reference, the C++ kernels for CPUs, or CUDA."""

    name: str
    device: torch.device
    dtype: torch.dtype  # the type of activations
    weight_dtype: torch.dtype
    cache_dtype: torch.dtype
    cache_order: str  # names the dimensions of one layer's part of a block, outermost first

    @property
    def matmul_dtype(self) -> torch.dtype:
        """The type to which `linear` rounds its inputs before the matmul."""
        return self.dtype

    @property
    def instruction_set(self) -> str:
        """The CPU's instruction set, or the GPU's name, whose size decides how sums are split."""
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        return torch.backends.cpu.get_cpu_capability().lower()

    @property
    def version(self) -> str:
        """A digest of this back end's source, and torch's version."""
        files = (Path(__file__).parent / self.name).rglob("*")
        sources = sorted(file for file in files if file.suffix in _SOURCE_SUFFIXES)
        digest = sha256(b"".join(file.read_bytes() for file in sources))
        return f"{digest.hexdigest()[:12]}, torch {torch.__version__}"

    @abstractmethod
    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        """Copy a host `[outputs, inputs]` weight, quantised or of any float type, to the device."""

    @abstractmethod
    def allocate_cache(self, levels: int, blocks: int, block_size: int, values: int) -> Tensor:
        """Allocate a KV cache of `[levels, blocks, block_size x values]`.

        A level holds one layer of each cache group, and keeps `values` elements of each token. One
        layer's cache is block_size x kv heads x `Heads.cached` columns of a level, in
        `cache_order`.

        In int8, each head of a token also has two float32 scales, which map the largest magnitude
        to 127. One is for the value. The other is for the key, or in a latent head for the part of
        the key that is not the value.
        """

    def clear_cache(self, cache: Tensor) -> None:
        """Discard the cache's content. A back end may release the memory until it is written."""
        return

    def allocate_states(self, rows: int, layers: int, values: int) -> Tensor:
        """Allocate float32 memory for the state slots or the draft log of recurrent layers."""
        return torch.empty(rows, layers, values, dtype=torch.float32, device=self.device)

    @abstractmethod
    def record(self, launches: Callable[[], None]) -> Callable[[], None]:
        """Return a function that repeats `launches` on the same tensors.

        `launches` calls only this object's operations, and neither `sample` nor `logprobs`.
        Recording may or may not run them.
        """

    def release_recordings(self) -> None:
        """Free what the device holds for recordings. None of them may be replayed afterwards."""
        return

    def call(self, work: Callable[[], object]) -> None:
        """Run `work`, which uses torch directly, in order with the kernels, in a recording too."""
        work()

    @abstractmethod
    def embed(self, tokens: Tensor, table: Matrix, scale: float, out: Tensor) -> None:
        """out = table[tokens] * scale"""

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        """out = x @ weight.T + bias. `out` is float32 for logits, whatever `dtype` is."""

    def gated_mlp(
        self, x: Tensor, gate_up: Matrix, kind: Activation, down: Matrix, inner: Tensor, out: Tensor
    ) -> None:
        """out = down(kind(gate(x)) * up(x)). `inner` is contiguous scratch, for `gate_up`."""
        gate, up = inner.chunk(2, 1)
        self.linear(x, gate_up, inner)
        self.activate(gate, kind, gate, up)
        self.linear(gate, down, out)

    @abstractmethod
    def linear_heads(self, x: Tensor, matrices: Stack, out: Tensor) -> None:
        """out[t, h] = x[t, h] @ matrices[h].T, which latent attention needs.

        Heads may have any stride. The matrices are not quantised, and have no bias.
        """

    @abstractmethod
    def add_lora(self, x: Tensor, bank: LoraBank, slots: Tensor, out: Tensor) -> None:
        """out[t] += x[t] @ down[s].T @ up[s] with s = slots[t], where s is not -1."""

    def add_loras(
        self, x: Tensor, banks: Sequence[LoraBank], slots: Tensor, outs: Sequence[Tensor]
    ) -> None:
        """Run `add_lora` for projections that share an input and the shape of `down`."""
        for bank, out in zip(banks, outs, strict=True):
            self.add_lora(x, bank, slots, out)

    @abstractmethod
    def rms_norm(
        self, x: Tensor, weight: Tensor, eps: float, out: Tensor, residual: Tensor | None = None
    ) -> None:
        """out = norm(x) * weight; with a residual, residual += x and that sum is normed.

        `weight` is float32. `out` may be `x`.
        """

    @abstractmethod
    def layer_norm(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: float,
        out: Tensor,
        residual: Tensor | None = None,
    ) -> None:
        """out = norm(x + residual) * weight + bias, both float32. `out` may be either input."""

    @abstractmethod
    def activate(self, x: Tensor, kind: Activation, out: Tensor, up: Tensor | None = None) -> None:
        """out = kind(x), times `up` for a gated layer. `out` may be `x`."""

    @abstractmethod
    def add_scaled(
        self, x: Tensor, x_scale: float, out: Tensor, y: Tensor | None = None, y_scale: float = 1.0
    ) -> None:
        """out = x * x_scale + y * y_scale. `out` may be either input."""

    @abstractmethod
    def soft_cap(self, logits: Tensor, cap: float) -> None:
        """logits = cap * tanh(logits / cap), in place and in float32."""

    @abstractmethod
    def copy_heads(self, x: Tensor, out: Tensor) -> None:
        """Copy `x` to `out`. Both are `[tokens, heads, size]`, with any stride between heads."""

    @abstractmethod
    def gate_heads(self, gates: Tensor, out: Tensor) -> None:
        """out *= sigmoid(gates), both laid out as for `copy_heads`."""

    @abstractmethod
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
        """Rotate the queries in place, and store rotated keys and values in one layer's cache.

        A row of `qkv` holds the query, key and value heads in that order; its keys and values may
        be overwritten. With no KV heads, nothing is stored. With no cache and no pages, keys and
        values are left in `qkv`.
        """

    @abstractmethod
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
        """Write causal attention over the cached keys and values to `out`.

        Padding rows get undefined values. `sinks` is a float32 logit for each query head, which
        joins only the softmax's denominator. With `soft_cap`, each scaled score becomes
        soft_cap * tanh(score / soft_cap).
        """

    def first_expanded(self, heads: Heads, pages: PagedKV) -> int | None:
        """Return the first sequence of a latent layer that takes `expanded_attention`, if any does.

        All later sequences take it too. A back end names one only if `pages` has `host_sizes`.
        """
        return None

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
        """Write latent attention for the sequences from `first` on, by expanding their latents.

        `expansion` has each head's matrices from a query to a latent, and from a latent to a value.
        A head of `queries` begins with its rotary part and then that matrix's input. The result is
        that of `linear_heads`, `paged_attention` and `linear_heads`, apart from rounding.
        """
        raise NotImplementedError

    @abstractmethod
    def segment_attention(
        self,
        qkv: Tensor,
        heads: Heads,
        scale: float,
        starts: Tensor,
        out: Tensor,
        window: AttentionWindow = EVERYWHERE,
    ) -> None:
        """Run an encoder's attention within each segment of rows, `starts[i]:starts[i + 1]`."""

    @abstractmethod
    def copy_blocks(self, cache: Tensor, pairs: Tensor) -> None:
        """Copy `[n, 2]` (source, target) blocks in every level. No target is also a source."""

    @abstractmethod
    def sample(
        self,
        logits: Tensor,
        metadata: SamplingMetadata,
        strategy: Strategy,
        window: int,
        out: SamplerOutput,
    ) -> None:
        """Sample tokens and verify drafts by the rules of `sampling.py`.

        `window` is that of `Strategy.NUCLEUS`. Neither `logits` nor `metadata` is changed.
        """

    @abstractmethod
    def logprobs(self, logits: Tensor, tokens: Tensor, counts: Tensor, out: Logprobs) -> None:
        """Write each row's log-softmax at `tokens[row]`, and its `counts[row]` best entries.

        A row whose token or count is negative is skipped. Equal logits rank by token id, and NaN
        counts as -inf. Entries of `out` that were not asked for get any value.
        """

    def process_logits(
        self, logits: Tensor, metadata: SamplingMetadata, strategy: Strategy, out: Tensor
    ) -> None:
        """Write the scores that `sample` draws from, over the temperature; -inf for other tokens.

        At temperature 0 nothing is divided or truncated. This default waits for the device.
        """
        from .reference.sampling import process_logits

        process_logits(logits, metadata, strategy, out)

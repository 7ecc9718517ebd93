"""The reference back end. It computes in float32 on the host."""

from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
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
from ..quantised import Weight, dequantised
from ..sampling import Logprobs, SamplerOutput, SamplingMetadata, Strategy
from . import sampling
from .cache import load, store
from .experts import ReferenceExperts
from .recurrent import ReferenceRecurrent

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu2": lambda x: F.relu(x).square(),
    "identity": lambda x: x,
}


class ReferenceKernels(ReferenceExperts, ReferenceRecurrent, Kernels):
    """Every operation in plain torch. `Kernels` documents what each one does."""

    name = "reference"
    cache_order = "token,head,kv"
    device = torch.device("cpu")
    dtype = weight_dtype = torch.float32

    def __init__(self, cache_dtype: torch.dtype | None = None) -> None:
        self.cache_dtype = cache_dtype or torch.float32

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        # Copies, since a float32 weight may still be mapped from a file that someone can edit.
        weight = dequantised(weight).to(torch.float32, copy=True)
        bias = None if bias is None else bias.to(torch.float32, copy=True)
        return Matrix(weight, bias, *weight.shape)

    def allocate_cache(self, levels: int, blocks: int, block_size: int, values: int) -> Tensor:
        return torch.empty(levels, blocks, block_size * values, dtype=self.cache_dtype)

    def record(self, launches: Callable[[], None]) -> Callable[[], None]:
        return launches

    def embed(self, tokens: Tensor, table: Matrix, scale: float, out: Tensor) -> None:
        out.copy_(table.data[tokens] * scale)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        out.copy_(F.linear(x, matrix.data, matrix.bias))

    def linear_heads(self, x: Tensor, matrices: Stack, out: Tensor) -> None:
        for head, matrix in enumerate(matrices.matrices):
            out[:, head] = x[:, head] @ matrix.data.T

    def add_lora(self, x: Tensor, bank: LoraBank, slots: Tensor, out: Tensor) -> None:
        for slot in set(slots.tolist()) - {-1}:
            rows = slots == slot
            out[rows] += x[rows] @ bank.down[slot].T @ bank.up[slot]

    def rms_norm(
        self, x: Tensor, weight: Tensor, eps: float, out: Tensor, residual: Tensor | None = None
    ) -> None:
        if residual is not None:
            x = residual.add_(x)
        out.copy_(F.rms_norm(x, weight.shape, weight, eps))

    def layer_norm(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: float,
        out: Tensor,
        residual: Tensor | None = None,
    ) -> None:
        if residual is not None:
            x = x + residual
        out.copy_(F.layer_norm(x, weight.shape, weight, bias, eps))

    def activate(self, x: Tensor, kind: Activation, out: Tensor, up: Tensor | None = None) -> None:
        activated = _ACTIVATIONS[kind](x)
        out.copy_(activated if up is None else activated * up)

    def add_scaled(
        self, x: Tensor, x_scale: float, out: Tensor, y: Tensor | None = None, y_scale: float = 1.0
    ) -> None:
        out.copy_(x * x_scale if y is None else x * x_scale + y * y_scale)

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        logits.div_(cap).tanh_().mul_(cap)

    def copy_heads(self, x: Tensor, out: Tensor) -> None:
        out.copy_(x)

    def gate_heads(self, gates: Tensor, out: Tensor) -> None:
        out.mul_(gates.sigmoid())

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
        queries, keys, values = _split(qkv, heads)
        if norms:
            for x, weight in ((queries, norms.query), (keys, norms.key), (values, norms.value)):
                if weight is not None:
                    self.rms_norm(x, weight, norms.eps, x)
        if rotation.table is not None:
            for x in (queries, keys):
                _rotate(x, rotation.table[positions, None], rotation.neighbours)
        if rotation.query_scales is not None:
            queries *= rotation.query_scales[positions, None, None]
        if not heads.kv or cache is None or pages is None:
            return
        real = pages.slots >= 0
        slots = pages.slots[real]
        locations = slots // pages.block_size, slots % pages.block_size
        store(cache, heads, locations, keys[real], values[real])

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
        queries = queries.unflatten(1, (heads.queries, heads.size))
        for seq, (start, end) in enumerate(pairwise(pages.starts.tolist())):
            if start == end:
                continue
            length = int(pages.lengths[seq])
            window = pages.window or length
            first = length - (end - start)
            seen = torch.arange(max(0, first - window + 1), length)
            blocks = pages.tables[pages.table_starts[seq] + seen // pages.block_size]
            keys, values = load(cache, heads, (blocks, seen % pages.block_size))
            distance = torch.arange(first, length)[:, None] - seen
            ahead = 0 if pages.lookahead is None else pages.lookahead[start:end, None]
            visible = (distance >= -ahead) & (distance < window)
            visible &= (seen >= pages.first) | (distance == 0)
            mask = torch.where(visible, 0.0, -torch.inf)
            if soft_cap:
                mask = mask + _cap_offsets(queries[start:end], keys, scale, soft_cap)
            if sinks is not None:  # a sink acts as one more position, whose key and value are zero
                keys, values = (F.pad(x, (0, 0, 0, 0, 0, 1)) for x in (keys, values))
                mask = F.pad(mask, (0, 1)).expand(heads.queries, -1, -1).clone()
                mask[:, :, -1] = sinks[:, None]
            out[start:end] = _attend(queries[start:end], keys, values, scale, mask)

    def segment_attention(
        self,
        qkv: Tensor,
        heads: Heads,
        scale: float,
        starts: Tensor,
        out: Tensor,
        window: AttentionWindow = EVERYWHERE,
    ) -> None:
        for start, end in pairwise(starts.tolist()):
            mask = None if window is EVERYWHERE else _segment_mask(end - start, window)
            out[start:end] = _attend(*_split(qkv[start:end], heads), scale, mask)

    def copy_blocks(self, cache: Tensor, pairs: Tensor) -> None:
        cache[:, pairs[:, 1]] = cache[:, pairs[:, 0]]

    def sample(
        self,
        logits: Tensor,
        metadata: SamplingMetadata,
        strategy: Strategy,
        window: int,
        out: SamplerOutput,
    ) -> None:
        sampling.sample(logits, metadata, strategy, window, out)

    def logprobs(self, logits: Tensor, tokens: Tensor, counts: Tensor, out: Logprobs) -> None:
        sampling.logprobs(logits, tokens, counts, out)


def _split(qkv: Tensor, heads: Heads) -> tuple[Tensor, Tensor, Tensor]:
    """Return views of the queries, the keys and the values, each `[tokens, heads, size]`."""
    by_head = qkv.unflatten(1, (heads.width // heads.size, heads.size))
    queries, keys, values = by_head.tensor_split([heads.queries, heads.queries + heads.kv], 1)
    return queries, keys, values


def _rotate(x: Tensor, angles: Tensor, neighbours: bool) -> None:
    cos, sin = angles.chunk(2, -1)
    x = x[..., : angles.shape[-1]]
    low, high = (x[..., ::2], x[..., 1::2]) if neighbours else x.chunk(2, -1)
    low[:], high[:] = low * cos - high * sin, high * cos + low * sin


def _segment_mask(length: int, window: AttentionWindow) -> Tensor:
    """Return a boolean attention mask, or an additive one if the window has a bias."""
    ahead = torch.arange(length) - torch.arange(length)[:, None]
    visible = (-window.before <= ahead) & (ahead <= window.after)
    if window.bias is None:
        return visible
    return window.bias[:, window.bias.shape[1] // 2 + ahead * visible].where(visible, -torch.inf)


def _cap_offsets(q: Tensor, k: Tensor, scale: float, cap: float) -> Tensor:
    """Return what soft capping adds to each score, as `[heads, queries, keys]`."""
    k = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
    scores = torch.einsum("qhd,khd->hqk", q, k) * scale
    return cap * (scores / cap).tanh() - scores


def _attend(q: Tensor, k: Tensor, v: Tensor, scale: float, visible: Tensor | None) -> Tensor:
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))  # [1, heads, tokens, size]
    mixed = F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)
    return mixed[0].transpose(0, 1).flatten(1)

"""Launches the attention kernels.

Tiles and grids are chosen from shapes alone, so that one CUDA graph fits any sequence lengths. A
*row* is one (token, query head) pair of a KV head.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...accuracy import TOLERANCES
from ...interface import AttentionWindow, Heads
from ..gpu import Gpu
from ..tuning import Trial, Way, row_range
from .kernels import attend_pages, attend_segments, merge_pieces
from .libraries import Library, attend_by_library, libraries_for, most_keys
from .plan import FIELDS, MAX_PIECES, PLAN_ROWS, plan_pieces
from .problem import Problem
from .softmax import LOG2_E, cache_scales, padded
from .tilings import NARROW_ROWS, Tiling, Tilings

_UNLIMITED = 2**30
_SHORT_ROWS = 2 * NARROW_ROWS  # in a mixed step, a chunk of up to this many rows takes narrow tiles
_NARROW_STEP_ROWS = 4 * NARROW_ROWS  # a step with no longer chunk takes only narrow tiles
_MERGED_PER_WARP = 256  # values of a piece, in one band of rows
_MERGED_PIECES = 8  # whose loads are in flight together
_DEEP_MERGE_PER_WARP = 4096  # values in flight together
_CHECKED_TOKENS = 16  # of a trial
_LIBRARY_TOKENS = 8  # for each SM; a shorter query chunk does not repay a library's launches


class Launch(NamedTuple):
    """One launch of attention. It takes the query chunks of `fewest_rows` to `most_rows` rows."""

    tiling: Tiling
    fewest_rows: int = 1
    most_rows: int = _UNLIMITED

    def most_tiles(self, rows: int, num_seqs: int) -> int:
        """Return the most tiles that this launch can need for a step of that shape."""
        height = self.tiling.rows
        num_seqs = min(num_seqs, rows // self.fewest_rows)
        return min(
            (rows + num_seqs * (height - 1)) // height, num_seqs * -(-self.most_rows // height)
        )


def paged_attention(gpu: Gpu, problem: Problem, invariant: bool) -> None:
    """Implement `Kernels.paged_attention`."""
    if not problem.rows or not len(problem.pages.lengths):
        return
    launches = _launches(gpu, problem, invariant)
    library = None if invariant else _library(gpu, problem)
    if library:
        fewest_tokens = _LIBRARY_TOKENS * gpu.processors
        attend_by_library(gpu, problem, library, fewest_tokens)
        most_rows = (fewest_tokens - 1) * problem.group
        launches = [each._replace(most_rows=min(each.most_rows, most_rows)) for each in launches]
    for launch in launches:
        if launch.fewest_rows <= launch.most_rows:
            _attend(gpu, problem, launch, invariant)


def _library(gpu: Gpu, problem: Problem) -> Library | None:
    """Return the library that takes this step's long query chunks, if one beat our kernel."""
    fewest_tokens = _LIBRARY_TOKENS * gpu.processors
    if len(problem.queries) < fewest_tokens or not (libraries := libraries_for(problem)):
        return None

    def attend(seeded: Problem, library: Library | None) -> None:
        if library:
            attend_by_library(gpu, seeded, library, fewest_tokens)
        else:
            tilings = _tilings(gpu, seeded.heads, seeded.queries, seeded.cache)
            ours = _wide_tiling(gpu, seeded, tilings, seeded.rows)
            _attend(gpu, seeded, Launch(ours), invariant=False)

    # The tuner is asked whatever the lengths are, since the steps that tune a worker have none.
    ways: dict[str, Library | None] = {"Triton": None, **libraries}
    trial = partial(_trial, problem, (1, 2 * fewest_tokens, 3 * fewest_tokens), attend)
    chosen = gpu.tuner.choose(f"attention for long prompts, {problem.kind}", "long", ways, trial)
    lengths = [length for count, length in problem.pages.host_sizes or () if count >= fewest_tokens]
    return chosen if lengths and max(lengths) <= most_keys(problem) else None


def _tilings(gpu: Gpu, heads: Heads, queries: Tensor, cache: Tensor) -> Tilings:
    is_hopper = gpu.capability[0] == 9
    return Tilings(heads, queries.itemsize, cache.dtype == torch.int8, gpu.warp_groups, is_hopper)


def _launches(gpu: Gpu, problem: Problem, invariant: bool) -> list[Launch]:
    """Choose the launches. If a step may mix short and long chunks, each kind gets its own."""
    tilings = _tilings(gpu, problem.heads, problem.queries, problem.cache)
    if invariant:  # one kernel for all, since a tile's shape decides the order of a row's sums
        return [Launch(tilings.invariant())]
    num_seqs = len(problem.pages.lengths)
    longest = problem.rows - (num_seqs - 1) * problem.group  # or more, with padding sequences
    if tilings.itemsize == 4 or longest <= _NARROW_STEP_ROWS:  # float32 uses no tensor cores
        return [Launch(_narrow_tiling(gpu, problem, tilings))]
    wide = _wide_tiling(gpu, problem, tilings, longest)
    if num_seqs == 1 or problem.group > _SHORT_ROWS:
        return [Launch(wide)]
    narrow = _narrow_tiling(gpu, problem, tilings)
    return [Launch(wide, fewest_rows=_SHORT_ROWS + 1), Launch(narrow, most_rows=_SHORT_ROWS)]


def _narrow_tiling(gpu: Gpu, problem: Problem, tilings: Tilings) -> Tiling:
    """Return the tuner's choice. Its trials grow with the card, as the best choice does."""
    tiles = problem.heads.kv * -(-problem.group // NARROW_ROWS)  # for one decoding sequence
    few_sequences = len(problem.pages.lengths) * tiles < gpu.processors // 2
    if few_sequences:
        shape, sizes = "a few sequences", (1, 1, 16 * gpu.processors)
    else:
        shape, sizes = "many sequences", (-(-4 * gpu.processors // tiles), 1, 4 * gpu.processors)
    return _tuned(gpu, problem, "decoding", shape, tilings.narrow(few_sequences), sizes)


def _wide_tiling(gpu: Gpu, problem: Problem, tilings: Tilings, rows: int) -> Tiling:
    """Return the tuner's choice. Tall tiles are the default only if they give each SM one."""
    ways, length = tilings.wide(), 16 * gpu.processors
    if rows * problem.heads.kv < ways[0].rows * gpu.processors:
        return _tuned(gpu, problem, "prefill", "short", ways[::-1], (1, gpu.processors, length))
    return _tuned(gpu, problem, "prefill", "long", ways, (1, length, length))


def _tuned(
    gpu: Gpu, like: Problem, step: str, shape: str, ways: list[Tiling], sizes: tuple[int, int, int]
) -> Tiling:
    def attend(seeded: Problem, tiling: Tiling) -> None:
        _attend(gpu, seeded, Launch(tiling), invariant=False)

    operation, trial = f"attention for {step}, {like.kind}", partial(_trial, like, sizes, attend)
    return gpu.tuner.choose(operation, shape, {way.name: way for way in ways}, trial)


def _trial(
    like: Problem, sizes: tuple[int, int, int], attend: Callable[[Problem, Way], None]
) -> Trial[Way]:
    problem = like.seeded(*sizes)
    problem = replace(problem, pages=problem.pages.for_one_pass())  # Planning is not timed.
    checked = slice(None, None, len(problem.out) // _CHECKED_TOKENS | 1)
    expected, tolerance = problem.expected(checked), TOLERANCES[problem.out.dtype]
    return Trial(partial(attend, problem), problem.out[checked], expected, tolerance)


def _attend(gpu: Gpu, problem: Problem, launch: Launch, invariant: bool) -> None:
    """Attend, and merge the pieces of split tiles."""
    heads, pages, tiling = problem.heads, problem.pages, launch.tiling
    queries, cache, soft_cap = problem.queries, problem.cache, problem.soft_cap
    window = min(pages.window or _UNLIMITED, _UNLIMITED)
    plan, arrivals, is_plan_new = _plan(gpu, problem, launch, window, invariant)
    partial_rows = arrivals.numel() * tiling.rows
    parts, statistics = gpu.empty(partial_rows, heads.value_size), gpu.empty(partial_rows, 2)
    shared = (plan, parts, statistics, problem.out, problem.out.stride(0))
    constants = _constants(heads, tiling)
    band, ahead = _merge_shape(problem, tiling)
    merge = {"BAND": band, "AHEAD": ahead, "INVARIANT": invariant}
    # One program merges a tile quickly only if few of its rows are real, as in decoding.
    merges_itself = problem.group <= band and (invariant or tiling.rows == NARROW_ROWS)
    extra = heads.size - heads.value_size  # a latent key's dimensions before its value
    gpu.launch_triton(
        attend_pages,
        (len(plan) * heads.kv,),
        *(*shared, queries, queries.stride(0), cache, cache.stride(0), pages.tables, window),
        *(problem.scale * LOG2_E.value, problem.sinks),
        *(cache_scales(cache, heads, pages.block_size), pages.lookahead),
        soft_cap / problem.scale if soft_cap else None,
        arrivals if merges_itself else None,
        int(is_plan_new),
        KEYS=tiling.keys,
        BLOCK=pages.block_size,
        EXTRA=extra,
        EXTRA_PADDED=padded(extra),
        FIRST=pages.first,
        num_stages=tiling.stages,
        **merge,
        **constants,
    )
    if not merges_itself:
        grid = (arrivals.numel(), -(-min(problem.rows, tiling.rows) // band))
        gpu.launch_triton(merge_pieces, grid, *shared, **merge, **constants)


def _merge_shape(problem: Problem, tiling: Tiling) -> tuple[int, int]:
    """Return how many rows a merge takes at once, and how many of their pieces."""
    size = padded(problem.heads.value_size)
    band = min(tiling.rows, _MERGED_PER_WARP * tiling.warps // size)
    if not tiling.deep_merge:
        return band, _MERGED_PIECES
    band = min(band, row_range(problem.group))
    return band, min(MAX_PIECES.value, _DEEP_MERGE_PER_WARP * tiling.warps // (band * size))


def _plan(
    gpu: Gpu, problem: Problem, launch: Launch, window: int, invariant: bool
) -> tuple[Tensor, Tensor, bool]:
    """Return a launch's plan, its counters of arrivals, and whether this layer wrote them."""
    pages, tiling, kv_heads = problem.pages, launch.tiling, problem.heads.kv
    num_seqs = len(pages.lengths)
    # The programs that are set aside for the pieces of split tiles.
    spare = max(2, gpu.processors * tiling.programs_per_processor // kv_heads)
    programs = spare + launch.most_tiles(problem.rows, num_seqs)
    sizes = (
        *(num_seqs, window, launch.fewest_rows, launch.most_rows, problem.group),
        *(tiling.rows, tiling.keys, spare, programs, kv_heads),
    )
    plans = {} if pages.plans is None else pages.plans
    is_new = sizes not in plans
    if is_new:
        ints = partial(gpu.empty, dtype=torch.int32)
        plans[sizes] = ints(programs, FIELDS.value), ints(spare, kv_heads)
        gpu.launch_triton(
            plan_pieces,
            (-(-programs // PLAN_ROWS.value),),
            *(pages.starts, pages.lengths, pages.table_starts, *sizes, *plans[sizes]),
            INVARIANT=invariant,
        )
    plan, arrivals = plans[sizes]
    return plan, arrivals, is_new


def segment_attention(
    gpu: Gpu,
    qkv: Tensor,
    heads: Heads,
    scale: float,
    starts: Tensor,
    out: Tensor,
    window: AttentionWindow,
) -> None:
    """Implement `Kernels.segment_attention` in one launch."""
    rows = len(qkv) * heads.queries // heads.kv
    num_seqs = len(starts) - 1
    if not rows or not num_seqs:
        return
    tiling = _tilings(gpu, heads, qkv, qkv).segments()
    gpu.launch_triton(
        attend_segments,
        (rows // tiling.rows + num_seqs, heads.kv),
        *(qkv, qkv.stride(0), out, out.stride(0), starts, num_seqs, scale * LOG2_E.value),
        *(window.before, window.after, window.bias),
        0 if window.bias is None else window.bias.shape[1],
        KEYS=tiling.keys,
        num_stages=tiling.stages,
        **_constants(heads, tiling),
    )


def _constants(heads: Heads, tiling: Tiling) -> dict[str, int]:
    """Return the compile-time arguments and the launch option that all these kernels share."""
    return {
        "KV_HEADS": heads.kv,
        "GROUP": heads.queries // heads.kv,
        "SIZE": heads.value_size,
        "PADDED": padded(heads.value_size),
        "ROWS": tiling.rows,
        "num_warps": tiling.warps,
    }

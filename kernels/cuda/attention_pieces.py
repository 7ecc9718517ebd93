"""Shares a step's attention among programs, on the device, where the lengths are known.

A launch takes the spans whose rows lie in a range, and cuts them into tiles. A tile whose keys are
several programs' share of the launch's work is cut into that many pieces, however full the batch.
The plan has a row for each program: `spare` rows for the pieces of such tiles, which always
suffice, and then one for each whole tile. So the grid depends on nothing but the step's shape.

Keys are dealt to lanes in turn, a run of steps at a time, and a piece takes one lane. In the
invariant mode the lanes are fixed. A tile then has a piece for each lane, or one for all.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

SEARCHED = tl.constexpr(256)  # spans looked at in one load
PLANNED = tl.constexpr(16)  # rows of the plan that one program writes
FIELDS = tl.constexpr(8)  # of a row
FIXED_LANES = tl.constexpr(16)
FIXED_RUN_KEYS = tl.constexpr(512)
_MAX_PIECES = tl.constexpr(32)


@triton.jit(
    do_not_specialize=[
        *("starts", "lengths", "table_starts", "span_count", "window", "fewest_rows", "most_rows"),
        *("group", "height", "keys", "spare", "programs"),
    ]
)
def plan_pieces(
    starts,
    lengths,
    table_starts,
    span_count,
    window,
    fewest_rows,  # of a span that the launch takes
    most_rows,
    group,
    height,  # of a tile
    keys,  # in a step
    spare,
    programs,
    plan,  # [programs, FIELDS], as `read_plan` reads it
    INVARIANT: tl.constexpr,
):
    batch = (starts, lengths, span_count, window, fewest_rows, most_rows, group, height, keys)
    work = tl.cast(1, tl.int64)
    for base in range(0, span_count, SEARCHED):
        _, _, _, tiles, steps = _extents(batch, base + tl.arange(0, SEARCHED))
        work += tl.sum(tiles.to(tl.int64) * steps, 0)
    share = ((work + (spare - 1)) // spare).to(tl.int32)

    rows = tl.program_id(0) * PLANNED + tl.arange(0, PLANNED)
    is_piece = rows < spare
    wanted = tl.where(is_piece, rows, rows - spare)  # counted among the pieces, or the whole tiles
    span, offset, ahead = rows * 0, wanted, wanted
    for base in range(0, span_count, SEARCHED):
        _, _, ends, tiles, steps = _extents(batch, base + tl.arange(0, SEARCHED))
        cuts = _pieces(steps, ends, share, INVARIANT)
        alike = (cuts > 1)[None, :] == is_piece[:, None]
        counts = tl.where(alike, (tiles * cuts)[None, :], 0)
        earlier = (tl.cumsum(counts, 1) <= ahead[:, None]).to(tl.int32)
        span += tl.sum(earlier, 1)
        offset -= tl.sum(earlier * counts, 1)
        ahead -= tl.sum(counts, 1)

    start, count, length, own_tiles, own_steps = _extents(batch, span)
    pieces, busy = _pieces(own_steps, length, share, INVARIANT), span < span_count
    first_row = (own_tiles - 1 - offset // pieces) * height  # late tiles are the longest
    table_start = tl.load(table_starts + span, busy, 0)
    fields = (
        tl.where(busy, pieces, 0),
        offset % pieces,
        first_row,
        start,
        count,
        length,
        table_start,
    )
    for at in tl.static_range(7):
        tl.store(plan + rows * FIELDS + at, fields[at], rows < programs)


@triton.jit
def read_plan(plan, AGAIN: tl.constexpr):
    """This program's piece, its tile's first row, and its span's start, count, length and table.

    `plan[0]`, which comes before them, counts the tile's pieces. It is 0 for an idle program.
    """
    first_row, start = tl.load(plan + 2, volatile=AGAIN), tl.load(plan + 3, volatile=AGAIN)
    count = tl.load(plan + 4, volatile=AGAIN)
    return tl.load(plan + 1), first_row, start, count, tl.load(plan + 5), tl.load(plan + 6)


@triton.jit
def _extents(batch, spans):
    """Each span's start, count and length, the tiles that the launch takes, and their steps."""
    starts, lengths, span_count, window, fewest_rows, most_rows, group, height, keys = batch
    real = spans < span_count
    start, length = tl.load(starts + spans, real, 0), tl.load(lengths + spans, real, 0)
    count = tl.load(starts + spans + 1, real, 0) - start
    rows = count * group
    tiles = tl.where((rows >= fewest_rows) & (rows <= most_rows), (rows + height - 1) // height, 0)
    return start, count, length, tiles, (tl.minimum(length, window + count) + keys - 1) // keys


@triton.jit
def _pieces(steps, length, share, INVARIANT: tl.constexpr):
    if INVARIANT:
        lanes = used_lanes(length)
        pieces = tl.where(lanes <= steps // share, lanes, 1)
    else:
        pieces = tl.minimum(steps // share, _MAX_PIECES)
    return tl.maximum(pieces, 1)


@triton.jit
def used_lanes(keys):
    """By that many keys, in the invariant mode."""
    return tl.minimum((keys + (FIXED_RUN_KEYS - 1)) // FIXED_RUN_KEYS, FIXED_LANES)


@triton.jit
def turns_before(step, lane, lanes, RUN: tl.constexpr):
    """How many of the steps before this one the lane is dealt."""
    begun = tl.minimum(tl.maximum(step % (RUN * lanes) - lane * RUN, 0), RUN)
    return step // (RUN * lanes) * RUN + begun


@triton.jit
def step_of(turn, lane, lanes, RUN: tl.constexpr):
    return turn + (turn // RUN * (lanes - 1) + lane) * RUN

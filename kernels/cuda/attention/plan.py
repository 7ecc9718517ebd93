"""Plans split-KV attention on the device, where the sequences' lengths are known.

A launch cuts its query chunks into tiles of rows. A tile with several times the average work of a
program is split along its keys into that many *pieces*, however full the batch is.

The plan has a row for each program. The first `spare` rows are for pieces, and always suffice. One
row follows for each whole tile. So the grid depends only on the step's shape. All layers of a cache
group share a plan, and within a pass only the counters of `arrivals` change.

A *step* here is one iteration of the attention loop. Runs of steps are dealt round-robin to
*splits*, and a piece computes one split. In the batch-invariant mode the splits are fixed, and a
tile has either a piece for each split or one program that computes them all in turn.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

SEQS_PER_LOAD = tl.constexpr(256)  # sequences that one load examines
PLAN_ROWS = tl.constexpr(16)  # rows of the plan that one program writes
FIELDS = tl.constexpr(8)  # int32 fields in a row of the plan
FIXED_SPLITS = tl.constexpr(16)
FIXED_RUN_KEYS = tl.constexpr(512)
MAX_PIECES = tl.constexpr(32)


@triton.jit(
    do_not_specialize=[
        "starts",
        "lengths",
        "table_starts",
        "num_seqs",
        "window",
        "fewest_rows",
        "most_rows",
        "group",
        "height",
        "keys",
        "spare",
        "programs",
        "kv_heads",
    ]
)
def plan_pieces(
    starts,
    lengths,
    table_starts,
    num_seqs,
    window,
    fewest_rows,  # the launch takes the query chunks whose rows number from this to `most_rows`
    most_rows,
    group,  # query heads for each KV head
    height,  # rows in a tile
    keys,  # keys in one step of the attention loop
    spare,  # rows of the plan that are set aside for pieces
    programs,
    kv_heads,
    plan,  # [programs, FIELDS], as `read_plan` reads it
    arrivals,  # [spare, KV heads], which are set to 0
    INVARIANT: tl.constexpr,
):
    """Write `PLAN_ROWS` rows of the plan. Every program first sums the whole launch's work."""
    batch = (starts, lengths, num_seqs, window, fewest_rows, most_rows, group, height, keys)
    work = tl.cast(1, tl.int64)
    for base in range(0, num_seqs, SEQS_PER_LOAD):
        _, _, _, tiles, steps = _extents(batch, base + tl.arange(0, SEQS_PER_LOAD))
        work += tl.sum(tiles.to(tl.int64) * steps, 0)
    steps_per_program = ((work + (spare - 1)) // spare).to(tl.int32)

    rows = tl.program_id(0) * PLAN_ROWS + tl.arange(0, PLAN_ROWS)
    is_piece = rows < spare
    wanted = tl.where(is_piece, rows, rows - spare)  # counted among the pieces, or the whole tiles
    # Find each row's sequence, and the row's offset among that sequence's pieces or tiles.
    seq = rows * 0
    offset = wanted
    ahead = wanted
    for base in range(0, num_seqs, SEQS_PER_LOAD):
        _, _, ends, tiles, steps = _extents(batch, base + tl.arange(0, SEQS_PER_LOAD))
        cuts = _pieces(steps, ends, steps_per_program, INVARIANT)
        alike = (cuts > 1)[None, :] == is_piece[:, None]
        counts = tl.where(alike, (tiles * cuts)[None, :], 0)
        earlier = (tl.cumsum(counts, 1) <= ahead[:, None]).to(tl.int32)
        seq += tl.sum(earlier, 1)
        offset -= tl.sum(earlier * counts, 1)
        ahead -= tl.sum(counts, 1)

    start, count, length, seq_tiles, seq_steps = _extents(batch, seq)
    pieces = _pieces(seq_steps, length, steps_per_program, INVARIANT)
    busy = seq < num_seqs
    first_row = (seq_tiles - 1 - offset // pieces) * height  # late tiles are the longest
    table_start = tl.load(table_starts + seq, busy, 0)
    fields = (
        tl.where(busy, pieces, 0),
        offset % pieces,
        first_row,
        start,
        count,
        length,
        table_start,
    )
    for field in tl.static_range(7):
        tl.store(plan + rows * FIELDS + field, fields[field], rows < programs)
    for head in range(kv_heads):
        tl.store(arrivals + rows * kv_heads + head, 0, is_piece)


@triton.jit
def read_plan(plan, AGAIN: tl.constexpr):
    """Return this program's piece, first row, and its sequence's start, count, length and table.

    `plan[0]`, which comes before them, counts the tile's pieces. It is 0 for an idle program.
    """
    first_row, start = tl.load(plan + 2, volatile=AGAIN), tl.load(plan + 3, volatile=AGAIN)
    count = tl.load(plan + 4, volatile=AGAIN)
    return tl.load(plan + 1), first_row, start, count, tl.load(plan + 5), tl.load(plan + 6)


@triton.jit
def _extents(batch, seqs):
    """Return each sequence's first token, new tokens, length, tiles, and steps for each tile."""
    starts, lengths, num_seqs, window, fewest_rows, most_rows, group, height, keys = batch
    real = seqs < num_seqs
    start, length = tl.load(starts + seqs, real, 0), tl.load(lengths + seqs, real, 0)
    count = tl.load(starts + seqs + 1, real, 0) - start
    rows = count * group
    tiles = tl.where((rows >= fewest_rows) & (rows <= most_rows), (rows + height - 1) // height, 0)
    return start, count, length, tiles, (tl.minimum(length, window + count) + keys - 1) // keys


@triton.jit
def _pieces(steps, length, steps_per_program, INVARIANT: tl.constexpr):
    """Return the number of pieces for a tile of this many steps."""
    if INVARIANT:
        num_splits = used_splits(length)
        pieces = tl.where(num_splits <= steps // steps_per_program, num_splits, 1)
    else:
        pieces = tl.minimum(steps // steps_per_program, MAX_PIECES)
    return tl.maximum(pieces, 1)


@triton.jit
def used_splits(keys):
    """Return how many of the batch-invariant mode's splits this many keys reach."""
    return tl.minimum((keys + (FIXED_RUN_KEYS - 1)) // FIXED_RUN_KEYS, FIXED_SPLITS)


@triton.jit
def turns_before(step, split, num_splits, RUN: tl.constexpr):
    """Return how many of the steps before `step` are dealt to `split`."""
    begun = tl.minimum(tl.maximum(step % (RUN * num_splits) - split * RUN, 0), RUN)
    return step // (RUN * num_splits) * RUN + begun


@triton.jit
def step_of(turn, split, num_splits, RUN: tl.constexpr):
    """Return the step that `split` is dealt on its turn number `turn`."""
    return turn + (turn // RUN * (num_splits - 1) + split) * RUN

#include "matrix.h"

struct Linear {
  Rows x;
  Int rows;
  Matrix matrix;
  Rows out;

  // A task is one panel for one band of rows. A band stays in the L2 cache while the panels pass.
  void run(Pool& pool) const {
    constexpr Int BAND_LANES = 96 << 10;
    Rows left = PAIRED ? rounded(pool) : x;
    Int tiles = ceil_div(rows, TILE_ROWS);
    Int bands = ceil_div(tiles, std::max<Int>(8, BAND_LANES / TILE_ROWS / matrix.depth()));
    Int panels = matrix.panels();
    pool.run(bands * panels, [&](Int task) {
      auto edge = [&](Int band) { return std::min(rows, tiles * band / bands * TILE_ROWS); };
      multiply_panel(left, task % panels, edge(task / panels), edge(task / panels + 1));
    });
  }

  // `x` as pairs of bfloat16, in the calling thread's scratch memory.
  Rows rounded(Pool& pool) const {
    Int stride = round_up(matrix.depth(), LANES);
    Rows pairs{scratch(rows * stride), stride};
    pool.run_rows(rows, matrix.depth(), [&](Int row) {
      const float* from = x[row];
      auto to = (BFloat16*)pairs[row];
      for_vectors(matrix.inputs, [&] VECTOR_BODY { store(to + at, load(from + at, lanes)); });
    });
    return pairs;
  }

  void multiply_panel(Rows left, Int index, Int row, Int end) const {
    Int column = index * TILE_WIDTH, width = std::min(TILE_WIDTH, matrix.outputs - column);
    Int passes = ceil_div(end - row, TILE_ROWS), depth = matrix.depth();
    Rows bias{matrix.bias ? matrix.bias + column : nullptr, 0};
    alignas(Floats) float spare[TILE_ROWS][TILE_WIDTH];
    for (Panel panel = open(index, passes); passes; passes--) {
      Int count = ceil_div(end - row, passes);
      Rows target = width == TILE_WIDTH ? out.from(row, column) : Rows{spare[0], TILE_WIDTH};
      multiply<TILE_VECTORS>(Product<Panel>{left.from(row), panel, 0, depth, 0, bias, target},
                             count);
      if (width < TILE_WIDTH)
        for (Int r = 0; r < count; r++) std::copy_n(spare[r], width, out[row + r] + column);
      panel.ahead += panel.step * depth;
      row += count;
    }
  }

  // Memory and arithmetic must overlap. A lone pass fetches just ahead of itself; several passes
  // share the fetching of the next panel.
  Panel open(Int index, Int passes) const {
    constexpr Int NEAR_BYTES = 4096;
    const Weight* data = matrix.panel(index);
    if (passes == 1) return {data, (const char*)data + NEAR_BYTES, Panel::ROW_BYTES};
    return {data, (const char*)matrix.panel(index + 1), ceil_div(Panel::ROW_BYTES, passes)};
  }
};

OPERATION(linear, Linear);

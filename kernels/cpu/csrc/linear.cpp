#include "matrix.h"

struct Linear {
  Rows x;
  Int rows;
  Matrix matrix;
  Rows out;

  // A task is one panel for one band of rows. A band stays in the L2 cache while the panels pass.
  void run(Pool& pool) const {
    constexpr Int BAND_LANES = 96 << 10;
    Rows left = PAIRED || matrix.parts ? prepared(pool) : x;
    Int tiles = ceil_div(rows, TILE_ROWS);
    Int width = matrix.parts ? matrix.prepared_width() : matrix.plain().depth();
    Int bands = ceil_div(tiles, std::max<Int>(8, BAND_LANES / TILE_ROWS / width));
    Int panels = matrix.panels();
    pool.run(bands * panels, [=](Int task) {
      auto edge = [&](Int band) { return std::min(rows, tiles * band / bands * TILE_ROWS); };
      Int panel = task % panels, row = edge(task / panels), end = edge(task / panels + 1);
      matrix.multiply(left.from(row), end - row, panel, out.from(row, panel * TILE_WIDTH), matrix,
                      panel + 1);
    });
  }

  // In the calling thread's scratch memory.
  Rows prepared(Pool& pool) const {
    Int stride = matrix.prepared_width();
    Rows to{scratch(rows * stride), stride};
    pool.run_rows(rows, matrix.inputs, [&](Int row) { matrix.prepare(x[row], to[row]); });
    return to;
  }
};

OPERATION(linear, Linear);

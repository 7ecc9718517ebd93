#include "matrix.h"

struct Linear {
  Rows x;
  Int rows;
  Matrix matrix;
  Rows out;

  // A task is one bundle of panels for one band of rows. A band stays in the L2 cache while the panels pass.
  void run(Pool& pool) const {
    constexpr Int BAND_LANES = 96 << 10;
    Rows left = PAIRED || matrix.parts ? prepared(pool) : x;
    Int tiles = ceil_div(rows, TILE_ROWS);
    Int width = matrix.parts ? matrix.prepared_width() : matrix.plain().depth();
    Int bands = ceil_div(tiles, std::max<Int>(8, BAND_LANES / TILE_ROWS / width));
    Int size = rows == 1 ? Matrix::bundle_size(matrix.panels(), pool.threads()) : 1;
    Int bundles = ceil_div(matrix.panels(), size);
    pool.run(bands * bundles, [=](Int task) {
      auto edge = [&](Int band) { return std::min(rows, tiles * band / bands * TILE_ROWS); };
      Int bundle = task % bundles, row = edge(task / bundles), end = edge(task / bundles + 1);
      matrix.multiply_bundle(left.from(row), end - row, bundle, size, out.from(row), matrix,
                             bundle + 1);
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

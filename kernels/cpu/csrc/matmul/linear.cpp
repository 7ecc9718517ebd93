// Linear layers: one matrix for all rows, or one matrix for each head.
#include "matrix.h"

struct Linear {
  Rows x;
  Int rows;
  Matrix matrix;
  Rows out;

  // A task is one bundle of panels for one band of rows. A band stays in the L2 cache while the
  // panels pass.
  void run(Pool& pool) const {
    constexpr Int BAND_LANES = 96 << 10;
    Rows left = PAIRED || matrix.parts ? prepared(pool) : x;
    Int tiles = ceil_div(rows, TILE_ROWS);
    Int width = matrix.parts ? matrix.prepared_width() : matrix.plain().depth();
    Int band_tiles = std::max<Int>({8, BAND_LANES / TILE_ROWS / width, matrix.band_tiles()});
    Int bands = ceil_div(tiles, band_tiles);
    Int size = rows == 1 ? Matrix::bundle_size(matrix.panels(), pool.threads()) : 1;
    Int bundles = ceil_div(matrix.panels(), size);
    pool.run(bands * bundles, [=](Int task) {
      auto edge = [&](Int band) { return std::min(rows, tiles * band / bands * TILE_ROWS); };
      Int bundle = task % bundles, row = edge(task / bundles), end = edge(task / bundles + 1);
      matrix.multiply_bundle(left.from(row), end - row, bundle, size, out.from(row), matrix,
                             bundle + 1);
    });
  }

  // Converts the inputs to the form that the matrix reads, in the calling thread's scratch memory.
  Rows prepared(Pool& pool) const {
    Int stride = matrix.prepared_width();
    Rows to{scratch(rows * stride), stride};
    pool.run_rows(rows, matrix.inputs, [&](Int row) { matrix.prepare(x[row], to[row]); });
    return to;
  }
};

OPERATION(linear, Linear);

struct LinearHeads {
  ByHead x, out;
  Int tokens, heads;
  const Matrix* matrices;

  void run(Pool& pool) const {
    pool.run(heads, [&](Int head) {
      const Matrix& matrix = matrices[head];
      Rows prepared{scratch(tokens * matrix.prepared_width()), matrix.prepared_width()};
      for (Int token = 0; token < tokens; token++)
        matrix.prepare(x.head(head)[token], prepared[token]);
      for (Int panel = 0; panel < matrix.panels(); panel++) {
        Int next = (panel + 1) % matrix.panels();
        matrix.multiply(prepared, tokens, panel, out.head(head).from(0, panel * TILE_WIDTH),
                        next ? matrix : matrices[(head + 1) % heads], next);
      }
    });
  }
};

OPERATION(linear_heads, LinearHeads);

// Copies a row-major weight into the panels that matrix.h describes.
#include "matrix.h"

EXPORT const Int panel_width = TILE_WIDTH;
EXPORT const Int panel_row_inputs = ROW_INPUTS;

struct Pack {
  const Weight* source;  // [outputs][inputs]
  Matrix matrix;

  void run(Pool& pool) const {
    constexpr Int BAND = 128;  // inputs at a time, so that the strided writes stay in the cache
    pool.run(matrix.panels(), [&](Int panel) {
      Int end = std::min(matrix.outputs, (panel + 1) * TILE_WIDTH);
      for (Int band = 0; band < matrix.inputs; band += BAND)
        for (Int output = panel * TILE_WIDTH; output < end; output++) {
          auto column = matrix.plain().column(output);
          const Weight* row = source + output * matrix.inputs;
          for (Int k = band, last = std::min(matrix.inputs, band + BAND); k < last; k++)
            column[k] = row[k];
        }
    });
  }
};

OPERATION(pack, Pack);

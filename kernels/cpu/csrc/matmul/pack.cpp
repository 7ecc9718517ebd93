// Copies a row-major weight into the panels that matrix.h describes.
#include <cstring>

#include "matrix.h"

EXPORT const Int panel_width = TILE_WIDTH;
EXPORT const Int panel_row_inputs = ROW_INPUTS;

struct Pack {
  const Weight* source;  // [outputs][inputs]
  Matrix matrix;

  void run(Pool& pool) const {
    pool.run(matrix.panels(), [&](Int panel) {
      const Int inputs = matrix.inputs;
      const Int first = panel * TILE_WIDTH;
      const Int outputs = std::min(matrix.outputs - first, TILE_WIDTH);
      const Weight* rows = source + first * inputs;
      Column columns[TILE_WIDTH];
      for (Int at = 0; at < outputs; at++) columns[at] = matrix.plain().column(first + at);
      // A band is one cache line of each output. With more, the strided writes evict each other.
      constexpr Int BAND = CACHE_LINE / sizeof(Weight);
      Int band = 0;
      for (; band + BAND <= inputs; band += BAND)
        for (Int at = 0; at < outputs; at++) {
          Weight line[BAND];
          std::memcpy(line, rows + at * inputs + band, sizeof line);
          Weight* to = &columns[at][band];
          UNROLL for (Int k = 0; k < BAND; k += ROW_INPUTS)
            std::memcpy(to + k * TILE_WIDTH, line + k, ROW_INPUTS * sizeof(Weight));
        }
      for (Int at = 0; at < outputs; at++)
        for (Int k = band; k < inputs; k++) columns[at][k] = rows[at * inputs + k];
    });
  }
};

OPERATION(pack, Pack);

// A packed weight is a run of panels. A panel holds TILE_WIDTH outputs as [inputs][TILE_WIDTH], so
// a product reads the whole matrix as one stream.
#pragma once

#include "tile.h"

// Two vectors of bfloat16 are interleaved, so that a shift and a mask widen them.
constexpr bool INTERLEAVED = std::is_same_v<Weight, BFloat16>;

struct Panel {
  static constexpr Int ROW_BYTES = TILE_WIDTH * sizeof(Weight);

  const Weight* data;
  const char* ahead;  // memory to fetch meanwhile, `step` bytes for each row
  Int step;

  INLINE void read(Int k, Int, Floats (&row)[TILE_VECTORS]) const {
    prefetch<ROW_BYTES>(ahead + k * step);
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
      if constexpr (INTERLEAVED) {
        Words pairs = load_bits<Words>(data + k * TILE_WIDTH + v / 2 * 2 * LANES);
        row[v] = Floats(v % 2 ? pairs & 0xFFFF0000 : pairs << 16);
      } else {
        row[v] = load(data + k * TILE_WIDTH + v * LANES);
      }
    }
  }
};

struct Matrix {
  Weight* data;
  float* bias;  // padded to whole panels, or null
  Int outputs, inputs;

  Int panels() const { return ceil_div(outputs, TILE_WIDTH); }
  Weight* panel(Int index) const { return data + index * inputs * TILE_WIDTH; }

  // An output's weights, one to a row.
  RowsOf<Weight> column(Int output) const {
    Int at = output % TILE_WIDTH;
    if (INTERLEAVED) at = at / (2 * LANES) * (2 * LANES) + at % LANES * 2 + at / LANES % 2;
    return {panel(output / TILE_WIDTH) + at, TILE_WIDTH};
  }
};

// A packed weight is a run of panels. A panel holds TILE_WIDTH outputs as [inputs][TILE_WIDTH], so
// a product reads the whole matrix as one stream.
#pragma once

#include "tile.h"

struct Matrix {
  Weight* data;
  float* bias;  // padded to whole panels, or null
  Int outputs, inputs;

  Int panels() const { return ceil_div(outputs, TILE_WIDTH); }
  Weight* panel(Int index) const { return data + index * inputs * TILE_WIDTH; }

  // An output's weights, one to a row, in the order that `load_columns` undoes.
  RowsOf<Weight> column(Int output) const {
    Int at = output % TILE_WIDTH;
    if (std::is_same_v<Weight, BFloat16>)
      at = at / (2 * LANES) * (2 * LANES) + at % LANES * 2 + at / LANES % 2;
    return {panel(output / TILE_WIDTH) + at, TILE_WIDTH};
  }
};

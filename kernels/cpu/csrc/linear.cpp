#include "matrix.h"

struct Linear {
  Rows x;
  Int rows;
  Matrix matrix;
  Rows out;

  // A task is one panel for one band of rows. A band stays in the L2 cache while the panels pass.
  void run(Pool& pool) const {
    constexpr Int BAND_VALUES = 96 << 10;
    Int tiles = ceil_div(rows, TILE_ROWS);
    Int bands = ceil_div(tiles, std::max<Int>(8, BAND_VALUES / TILE_ROWS / matrix.inputs));
    Int panels = matrix.panels();
    pool.run(bands * panels, [&](Int task) {
      auto edge = [&](Int band) { return std::min(rows, tiles * band / bands * TILE_ROWS); };
      multiply_panel(task % panels, edge(task / panels), edge(task / panels + 1));
    });
  }

  // The passes over this panel share the fetching of the next, so memory and arithmetic overlap.
  void multiply_panel(Int panel, Int row, Int end) const {
    Int column = panel * TILE_WIDTH, width = std::min(TILE_WIDTH, matrix.outputs - column);
    Int passes = ceil_div(end - row, TILE_ROWS);
    alignas(Floats) float spare[TILE_ROWS][TILE_WIDTH];
    Product<Weight> product;
    product.w = {matrix.panel(panel), TILE_WIDTH};
    product.depth = matrix.inputs;
    product.start = {matrix.bias ? matrix.bias + column : nullptr, 0};
    product.ahead = {(const char*)matrix.panel(panel + 1), ceil_div(TILE_WIDTH * sizeof(Weight), passes)};
    for (; passes; passes--) {
      Int count = ceil_div(end - row, passes);
      product.x = x.from(row);
      product.out = width == TILE_WIDTH ? out.from(row, column) : Rows{spare[0], TILE_WIDTH};
      multiply<TILE_VECTORS>(product, count);
      if (width < TILE_WIDTH)
        for (Int r = 0; r < count; r++) std::copy_n(spare[r], width, out[row + r] + column);
      product.ahead.from += product.ahead.step * matrix.inputs;
      row += count;
    }
  }
};

OPERATION(linear, Linear);

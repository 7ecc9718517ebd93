// The inner loop of every matrix product. Each output is one chain of multiply-adds in the order of
// k, so its bits do not depend on the shape of the tile that holds it.
#pragma once

#include "operation.h"

constexpr int TILE_ROWS = REGISTERS == 32 ? 6 : 5;
constexpr int TILE_VECTORS = REGISTERS == 32 ? 4 : 2;
constexpr Int TILE_WIDTH = TILE_VECTORS * LANES;

// Memory to fetch meanwhile: `step` bytes for each k.
struct Lookahead {
  const char* from;
  Int step;
};

// out = start + x @ w, where a `start` without data is 0.
template <class T>
struct Product {
  Rows x;
  RowsOf<const T> w;
  Int depth;
  Rows start, out;
  Lookahead ahead;
};

template <class T, int VECTORS>
INLINE void load_columns(const T* from, Floats (&columns)[VECTORS]) {
  UNROLL for (int v = 0; v < VECTORS; v++) columns[v] = load(from + v * LANES);
}

// Two vectors of bfloat16 are interleaved, so that a shift and a mask widen them.
template <int VECTORS>
INLINE void load_columns(const BFloat16* from, Floats (&columns)[VECTORS]) {
  UNROLL for (int v = 0; v < VECTORS; v += 2) {
    Words pairs = load_bits<Words>(from + v * LANES);
    columns[v] = Floats(pairs << 16);
    columns[v + 1] = Floats(pairs & 0xFFFF0000);
  }
}

template <class T, int ROWS, int VECTORS>
__attribute__((noinline)) void multiply_tile(const Product<T>& p) {
  Floats sums[ROWS][VECTORS];
  UNROLL for (int r = 0; r < ROWS; r++)
    UNROLL for (int v = 0; v < VECTORS; v++)
      sums[r][v] = p.start.data ? load(p.start[r] + v * LANES) : Floats{};

  const char* ahead = p.ahead.from;
  for (Int k = 0; k < p.depth; k++, ahead += p.ahead.step) {
    __builtin_prefetch(ahead, 0, 2);
    if (VECTORS * LANES * sizeof(T) > CACHE_LINE) __builtin_prefetch(ahead + CACHE_LINE, 0, 2);
    Floats columns[VECTORS];
    load_columns(p.w[k], columns);
    UNROLL for (int r = 0; r < ROWS; r++) {
      Floats x = splat(p.x[r][k]);
      UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] = fma(x, columns[v], sums[r][v]);
    }
  }

  Rows out = p.out;
  UNROLL for (int r = 0; r < ROWS; r++)
    UNROLL for (int v = 0; v < VECTORS; v++) store(out[r] + v * LANES, sums[r][v]);
}

template <int VECTORS, int ROWS = TILE_ROWS, class T>
INLINE void multiply(const Product<T>& product, Int rows) {
  if constexpr (ROWS > 1)
    if (rows < ROWS) return multiply<VECTORS, ROWS - 1>(product, rows);
  multiply_tile<T, ROWS, VECTORS>(product);
}

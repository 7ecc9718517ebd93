// The inner loop of every matmul. Each output is one chain of multiply-adds in the order of
// k, so its bits do not depend on the shape of the tile that holds it.
#pragma once

#include "../core/operation.h"
#include "../core/pairs.h"

// The largest tiles whose sums and operands all stay in registers.
constexpr int TILE_ROWS = LANES == 16 ? 6 : 5;
constexpr int TILE_VECTORS = REGISTERS == 32 ? 4 : 2;
constexpr Int TILE_WIDTH = TILE_VECTORS * LANES;

// out = start + x[:, first:end] @ w[first:end, column:], where a `start` without data is 0.
// `w.read(k, column, vectors)` loads a row of the right operand, and prefetches what comes later.
template <class Operand>
struct Matmul {
  Rows x;
  const Operand& w;
  Int first, end, column;
  Rows start, out;
};

// Whether an operand's lanes are pairs of bfloat16s. If so, so are the elements of x, and k counts
// pairs.
template <class Operand>
constexpr bool IN_PAIRS = false;

template <class Operand>
INLINE Floats multiply_add(Floats x, Floats w, Floats sum) {
  if constexpr (IN_PAIRS<Operand>) return add_pair_products(x, w, sum);
  return fma(x, w, sum);
}

template <int ROWS, int VECTORS, class Operand>
__attribute__((noinline)) void multiply_tile(const Matmul<Operand>& p) {
  Floats sums[ROWS][VECTORS];
  UNROLL for (int r = 0; r < ROWS; r++)
    UNROLL for (int v = 0; v < VECTORS; v++)
      sums[r][v] = p.start.data ? load(p.start[r] + p.column + v * LANES) : Floats{};

  for (Int k = p.first; k < p.end; k++) {
    Floats w[VECTORS];
    p.w.read(k, p.column, w);
    UNROLL for (int r = 0; r < ROWS; r++) {
      Floats x = splat(p.x[r][k]);
      UNROLL for (int v = 0; v < VECTORS; v++)
        sums[r][v] = multiply_add<Operand>(x, w[v], sums[r][v]);
    }
  }

  Rows out = p.out.from(0, p.column);
  UNROLL for (int r = 0; r < ROWS; r++)
    UNROLL for (int v = 0; v < VECTORS; v++) store(out[r] + v * LANES, sums[r][v]);
}

template <int VECTORS, int ROWS = TILE_ROWS, class Operand>
INLINE void multiply(const Matmul<Operand>& matmul, Int rows) {
  if constexpr (ROWS > 1)
    if (rows < ROWS) return multiply<VECTORS, ROWS - 1>(matmul, rows);
  multiply_tile<ROWS, VECTORS>(matmul);
}

// Covers the columns from `matmul.column` to `end`, rounded up to a whole vector. To copy
// `matmul` would cost attention several percent, as the copy waits for the last tile's stores.
template <int VECTORS = TILE_VECTORS, class Operand>
INLINE void multiply_across(Matmul<Operand>&& matmul, Int rows, Int end) {
  for (; end - matmul.column > (VECTORS - 1) * LANES; matmul.column += VECTORS * LANES)
    multiply<VECTORS>(matmul, rows);
  if constexpr (VECTORS > 1) multiply_across<VECTORS / 2>(std::move(matmul), rows, end);
}

template <Int BYTES>
INLINE void prefetch(const void* from) {
  UNROLL for (Int at = 0; at < BYTES; at += CACHE_LINE) __builtin_prefetch((const char*)from + at);
}

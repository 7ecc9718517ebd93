// A packed weight is a run of panels. A panel holds TILE_WIDTH outputs as [inputs][TILE_WIDTH], so
// a product reads the whole matrix as one stream.
#pragma once

#include "tile.h"

// With ROUND_INPUTS, where the CPU has a bfloat16 dot product, a panel is instead
// [inputs / 2][TILE_WIDTH][2]. Each lane of either operand then holds two inputs in place of a float.
#if defined(ROUND_INPUTS) && defined(__AVX512BF16__)
constexpr bool PAIRED = std::is_same_v<Weight, BFloat16>;
#else
constexpr bool PAIRED = false;
#endif
constexpr Int ROW_INPUTS = PAIRED ? 2 : 1;

// Otherwise two vectors of bfloat16 are interleaved, so that a shift and a mask widen them.
constexpr bool INTERLEAVED = std::is_same_v<Weight, BFloat16> && !PAIRED;

struct Panel {
  static constexpr Int ROW_BYTES = ROW_INPUTS * TILE_WIDTH * sizeof(Weight);

  const Weight* data;
  const char* ahead;  // memory to fetch meanwhile, `step` bytes for each row
  Int step;

  INLINE void read(Int k, Int, Floats (&row)[TILE_VECTORS]) const {
    prefetch<ROW_BYTES>(ahead + k * step);
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
      if constexpr (PAIRED) {
        row[v] = load_bits<Floats>(data + 2 * (k * TILE_WIDTH + v * LANES));
      } else if constexpr (INTERLEAVED) {
        Words pairs = load_bits<Words>(data + k * TILE_WIDTH + v / 2 * 2 * LANES);
        row[v] = Floats(v % 2 ? pairs & 0xFFFF0000 : pairs << 16);
      } else {
        row[v] = load(data + k * TILE_WIDTH + v * LANES);
      }
    }
  }
};

#if defined(__AVX512BF16__)
INLINE Floats multiply_add(const Panel&, Floats x, Floats w, Floats sum) {
  return PAIRED ? Floats(_mm512_dpbf16_ps(sum, __m512bh(x), __m512bh(w))) : fma(x, w, sum);
}
#endif

// One output's weights.
struct Column {
  Weight* data;

  Weight& operator[](size_t k) const {
    return data[k / ROW_INPUTS * ROW_INPUTS * TILE_WIDTH + k % ROW_INPUTS];
  }
};

struct Matrix {
  Weight* data;
  float* bias;  // padded to whole panels, or null
  Int outputs, inputs;

  Int panels() const { return ceil_div(outputs, TILE_WIDTH); }
  Int depth() const { return ceil_div(inputs, ROW_INPUTS); }  // a panel's rows
  Weight* panel(Int index) const { return data + index * depth() * ROW_INPUTS * TILE_WIDTH; }

  Column column(Int output) const {
    Int at = output % TILE_WIDTH;
    if (INTERLEAVED) at = at / (2 * LANES) * (2 * LANES) + at % LANES * 2 + at / LANES % 2;
    return {panel(output / TILE_WIDTH) + at * ROW_INPUTS};
  }
};

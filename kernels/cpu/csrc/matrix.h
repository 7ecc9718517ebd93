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

  // A product reads each row of inputs as `prepare` wrote it, in this many floats.
  Int prepared_width() const { return round_up(depth(), LANES); }

  void prepare(const float* x, float* to) const {
    if (!PAIRED) return (void)std::copy_n(x, inputs, to);
    for_vectors(inputs, [&] VECTOR_BODY { store((BFloat16*)to + at, load(x + at, lanes)); });
  }

  // out = x @ panel(index), while the panel that the caller will ask for next is fetched.
  void multiply(Rows x, Int rows, Int index, Rows out, const Matrix& next, Int next_index) const {
    Int column = index * TILE_WIDTH, width = std::min(TILE_WIDTH, outputs - column);
    Int passes = ceil_div(rows, TILE_ROWS), row = 0;
    Rows start{bias ? bias + column : nullptr, 0};
    alignas(Floats) float spare[TILE_ROWS][TILE_WIDTH];
    for (Panel panel = open(index, passes, next.panel(next_index)); passes; passes--) {
      Int count = ceil_div(rows - row, passes);
      Rows target = width == TILE_WIDTH ? out.from(row) : Rows{spare[0], TILE_WIDTH};
      ::multiply<TILE_VECTORS>(Product<Panel>{x.from(row), panel, 0, depth(), 0, start, target},
                               count);
      if (width < TILE_WIDTH)
        for (Int r = 0; r < count; r++) std::copy_n(spare[r], width, out[row + r]);
      panel.ahead += panel.step * depth();
      row += count;
    }
  }

  // Memory and arithmetic must overlap. A lone pass fetches just ahead of itself; several passes
  // share the fetching of the next panel.
  Panel open(Int index, Int passes, const Weight* next) const {
    constexpr Int NEAR_BYTES = 4096;
    const Weight* data = panel(index);
    if (passes == 1) return {data, (const char*)data + NEAR_BYTES, Panel::ROW_BYTES};
    return {data, (const char*)next, ceil_div(Panel::ROW_BYTES, passes)};
  }
};

// Quantises a group of activations to int8, for the integer dot products.
#pragma once

#include "dot.h"

// The scale makes the largest input 127. Where wide weights meet products that come in pairs, it
// also bounds each pair's sum, to 128 once rounded: 255 times that still fits 16 bits.
// The weights' offsets change OFFSETS times in a group.
template <int GROUP, int OFFSETS = 1>
struct RoundedGroup {
  uint32_t steps[GROUP / 4];  // four inputs each
  uint32_t start;
  float scale;
  float minus_totals[OFFSETS];  // of the inputs as rounded

  template <bool WIDE, int ZERO>
  INLINE void round(const float* x) {
    Ints sizes = Ints(splat(1e-30f));  // compared as integers, so that NaN wins
    auto larger = [](Ints a, Ints b) { return a > b ? a : b; };
    UNROLL for (int at = 0; at < GROUP; at += LANES) {
      Floats values = load(x + at);
      sizes = larger(sizes, Ints(values) & 0x7FFFFFFF);
      if (PAIRED_SUMS && WIDE) sizes = larger(sizes, Ints(values + swapped(values)) & 0x7FFFFFFF);
    }
    float peak = reduce(Floats(sizes), [&](Floats a, Floats b) {
      return Floats(larger(Ints(a), Ints(b)));
    });
    Floats inverse = splat(127 / peak), parts[OFFSETS] = {};
    UNROLL for (int at = 0; at < GROUP; at += LANES) {
      Floats shifted = load(x + at) * inverse + 0x1.8p23f;  // its low bits are the nearest integer
      store_low_bytes((char*)steps + at, Ints(shifted));
      parts[at * OFFSETS / GROUP] += shifted - 0x1.8p23f;
    }
    Floats sums = parts[0];
    UNROLL for (int part = 1; part < OFFSETS; part++) sums += parts[part];
    float sum = sum_of(sums);
    float high = PAIRED_SUMS && !WIDE ? sum_of((lane_numbers() & 2) != 0 ? sums : Floats{}) : 0;
    start = ZERO ? start_of<WIDE>(-ZERO * (sum - high), -ZERO * high) : 0;
    scale = peak * (1.f / 127);
    UNROLL for (int part = 0; part < OFFSETS; part++)
      minus_totals[part] = -(OFFSETS == 1 ? sum : sum_of(parts[part])) * scale;
  }

  static INLINE Floats swapped(Floats pairs) {
    Floats other{};
    UNROLL for (int lane = 0; lane < LANES; lane++) other[lane] = pairs[lane ^ 1];
    return other;
  }
};

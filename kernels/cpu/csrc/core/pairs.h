// Arithmetic on vectors whose lanes each hold a *pair* of bfloat16s, the first in the low half.
// AVX512-BF16 multiplies twice as many of these a cycle as it does floats.
#pragma once

#include "simd.h"

// The build defines ROUND_INPUTS unless the setting `cpu_products` is `float32`.
#if defined(ROUND_INPUTS) && defined(__AVX512BF16__)

constexpr bool USES_PAIRS = true;

// Adds the two products of each lane to its float in `sum`.
INLINE Floats add_pair_products(Floats a, Floats b, Floats sum) {
  return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
}

// Rounds two vectors of consecutive floats to one vector of pairs.
INLINE Floats round_to_pairs(Floats first, Floats second) {
  return Floats(_mm512_cvtne2ps_pbh(second, first));
}

// Rounds the first `count` lanes into the first or second `half` of as many pairs. The other halves
// are neither read nor written.
INLINE void store_in_pairs(void* pairs, Int half, Floats x, Int count) {
  uint32_t mask = 0x55555555u >> 2 * (LANES - count) << half;
  _mm512_mask_storeu_epi16(pairs, mask, __m512i(bfloat16_bits(x) << uint32_t(16 * half)));
}

// Replaces each x by 2 to its power, with a relative error of 1e-4, for a result that is rounded to
// bfloat16. It is exactly 1 at 0, and exactly 0 at -INF. The vectors take each step together, so
// that none waits for its own last result.
template <int VECTORS>
INLINE void rough_exp2(Floats (&x)[VECTORS]) {
  Floats fractions[VECTORS], series[VECTORS];
  UNROLL for (int v = 0; v < VECTORS; v++) {
    fractions[v] = _mm512_reduce_ps(x[v], _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    series[v] = splat(0.07707f);
  }
  UNROLL for (float c : {0.22764f, 0.69512f, 1.f})
    UNROLL for (int v = 0; v < VECTORS; v++) series[v] = fma(series[v], fractions[v], splat(c));
  UNROLL for (int v = 0; v < VECTORS; v++) x[v] = _mm512_scalef_ps(series[v], x[v]);
}

#else  // These are only declared, for branches that are never compiled.

constexpr bool USES_PAIRS = false;
Floats add_pair_products(Floats a, Floats b, Floats sum);
Floats round_to_pairs(Floats first, Floats second);
void store_in_pairs(void* pairs, Int half, Floats x, Int count);
template <int VECTORS>
void rough_exp2(Floats (&x)[VECTORS]);

#endif

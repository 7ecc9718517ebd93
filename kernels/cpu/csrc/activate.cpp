#include "operation.h"

// x * sigmoid(y)
INLINE Floats gate(Floats x, Floats y) { return x / (1.f + exp(min(-y, splat(87.f)))); }

INLINE Floats silu(Floats x) { return gate(x, x); }

INLINE Floats gelu_tanh(Floats x) {
  return gate(x, x * fma(x * x, splat(0.0713548163f), splat(1.59576912f)));
}

// The normal distribution's tail comes from Abramowitz and Stegun's 26.2.17, good to 7.5e-8.
INLINE Floats gelu(Floats x) {
  Floats t = 1.f / fma(max(x, -x), splat(0.2316419f), splat(1.f));
  Floats series = splat(1.330274429f);
  UNROLL for (float c : {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f})
    series = fma(series, t, splat(c));
  Floats tail = series * t * 0.39894228f * exp(x * x * -0.5f);
  return x * (x < 0.f ? tail : 1.f - tail);
}

struct Activate {
  enum Kind : Int { SILU, GELU, GELU_TANH };  // in the order of `Activation` in interface.py

  Rows x, up, out;
  Int rows, width;
  Kind kind;

  void run(Pool& pool) const {
    pool.run_rows(rows, 2 * width, [&](Int row) {
      if (kind == SILU) apply<silu>(row);
      if (kind == GELU) apply<gelu>(row);
      if (kind == GELU_TANH) apply<gelu_tanh>(row);
    });
  }

  template <Floats (*function)(Floats)>
  void apply(Int row) const {
    const float *from = x[row], *factors = up[row];
    float* to = out[row];
    for_vectors(width, [&] VECTOR_BODY {
      Floats activated = function(load(from + at, lanes));
      store(to + at, factors ? activated * load(factors + at, lanes) : activated, lanes);
    });
  }
};

OPERATION(activate, Activate);

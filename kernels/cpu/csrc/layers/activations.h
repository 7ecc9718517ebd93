// The activation functions, on vectors and on rows.
#pragma once

#include "../core/operation.h"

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

INLINE Floats relu2(Floats x) { return x * max(x, Floats{}); }

INLINE Floats identity(Floats x) { return x; }

enum class Activation : Int { SILU, GELU, GELU_TANH, RELU2, IDENTITY };  // as in linear.py

template <Floats (*function)(Floats)>
void activate_row(const float* from, const float* factors, float* to, Int width) {
  for_vectors(width, [&] VECTOR_BODY {
    Floats activated = function(load(from + at, lanes));
    store(to + at, factors ? activated * load(factors + at, lanes) : activated, lanes);
  });
}

// to = kind(from), times any `factors`.
inline void activate_row(Activation kind, const float* from, const float* factors, float* to,
                         Int width) {
  if (kind == Activation::SILU) activate_row<silu>(from, factors, to, width);
  if (kind == Activation::GELU) activate_row<gelu>(from, factors, to, width);
  if (kind == Activation::GELU_TANH) activate_row<gelu_tanh>(from, factors, to, width);
  if (kind == Activation::RELU2) activate_row<relu2>(from, factors, to, width);
  if (kind == Activation::IDENTITY) activate_row<identity>(from, factors, to, width);
}

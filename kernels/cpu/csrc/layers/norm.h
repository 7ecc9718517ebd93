// The row-wise pieces that the norms share.
#pragma once

#include "../core/operation.h"

inline void add_rows(const float* a, const float* b, Int width, float* out) {
  for_vectors(width, [&] VECTOR_BODY {
    store(out + at, load(a + at, lanes) + load(b + at, lanes), lanes);
  });
}

inline float inverse_rms(const float* x, Int width, float eps) {
  Floats squares{};
  for_vectors(width, [&] VECTOR_BODY {
    Floats values = load(x + at, lanes);
    squares = fma(values, values, squares);
  });
  return 1 / __builtin_sqrtf(sum_of(squares) / width + eps);
}

inline void rms_norm_row(const float* x, const float* weight, Int width, float eps, float* out) {
  float scale = inverse_rms(x, width, eps);
  for_vectors(width, [&] VECTOR_BODY {
    store(out + at, load(x + at, lanes) * scale * load(weight + at, lanes), lanes);
  });
}

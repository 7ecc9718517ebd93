#include "norm.h"

struct LayerNorm {
  Rows x, residual, out;
  Int rows, width;
  const float *weight, *bias;
  double eps;

  void run(Pool& pool) const {
    pool.run_rows(rows, width, [&](Int row) {
      if (residual.data) add_rows(x[row], residual[row], width, out[row]);
      normalise(residual.data ? out[row] : x[row], out[row]);
    });
  }

  void normalise(const float* from, float* to) const {
    Floats sums{};
    for_vectors(width, [&] VECTOR_BODY { sums += load(from + at, lanes); });
    float mean = sum_of(sums) / width;
    for_vectors(width, [&] VECTOR_BODY { store(to + at, load(from + at, lanes) - mean, lanes); });
    float scale = inverse_rms(to, width, eps);
    for_vectors(width, [&] VECTOR_BODY {
      Floats normed = load(to + at, lanes) * scale;
      store(to + at, fma(normed, load(weight + at, lanes), load(bias + at, lanes)), lanes);
    });
  }
};

OPERATION(layer_norm, LayerNorm);

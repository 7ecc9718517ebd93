// RMSNorm, LayerNorm, and the gated RMSNorm that follows a recurrent layer.
#include "activations.h"
#include "norm.h"

struct RmsNorm {
  Rows x, residual, out;
  Int rows, width;
  const float* weight;
  double eps;

  void run(Pool& pool) const {
    pool.run_rows(rows, width, [&](Int row) {
      if (residual.data) add_rows(x[row], residual[row], width, residual[row]);
      rms_norm_row(residual.data ? residual[row] : x[row], weight, width, eps, out[row]);
    });
  }
};

OPERATION(rms_norm, RmsNorm);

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

struct GatedNorm {
  Rows x, gates;
  Int rows, width, size;
  const float* weight;
  double eps;
  Int gate_first;

  void run(Pool& pool) const {
    pool.run_rows(rows, 2 * width, [&](Int row) {
      if (gate_first) apply_gates(x[row], gates[row]);
      for (Int at = 0; at < width; at += size)
        rms_norm_row(x[row] + at, weight + at, size, eps, x[row] + at);
      if (!gate_first) apply_gates(x[row], gates[row]);
    });
  }

  void apply_gates(float* values, const float* by) const {
    for_vectors(width, [&] VECTOR_BODY {
      store(values + at, load(values + at, lanes) * silu(load(by + at, lanes)), lanes);
    });
  }
};

OPERATION(gated_norm, GatedNorm);

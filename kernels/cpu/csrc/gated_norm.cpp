#include "activations.h"
#include "norm.h"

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

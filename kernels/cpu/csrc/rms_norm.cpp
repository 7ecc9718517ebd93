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

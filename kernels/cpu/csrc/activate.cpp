#include "activations.h"

struct Activate {
  Rows x, up, out;
  Int rows, width;
  Activation kind;

  void run(Pool& pool) const {
    pool.run_rows(rows, 2 * width,
                  [&](Int row) { activate_row(kind, x[row], up[row], out[row], width); });
  }
};

OPERATION(activate, Activate);

// Elementwise operations. kernels/interface.py says what each one computes.
#include "activations.h"

struct AddScaled {
  Rows x, y, out;
  Int rows, width;
  double x_scale, y_scale;

  void run(Pool& pool) const {
    pool.run_rows(rows, width, [&](Int row) {
      for_vectors(width, [&] VECTOR_BODY {
        Floats sum = load(x[row] + at, lanes) * float(x_scale);
        if (y.data) sum += load(y[row] + at, lanes) * float(y_scale);
        store(out[row] + at, sum, lanes);
      });
    });
  }
};

struct SoftCap {
  Rows logits;
  Int rows, width;
  double cap;

  void run(Pool& pool) const {
    pool.run_rows(rows, width, [&](Int row) {
      for_vectors(width, [&] VECTOR_BODY {
        Floats grown = exp(min(splat(60.f), load(logits[row] + at, lanes) * float(2 / cap)));
        store(logits[row] + at, (grown - 1.f) / (grown + 1.f) * float(cap), lanes);
      });
    });
  }
};

template <bool GATES>
struct MapHeads {
  ByHead x, out;
  Int tokens, heads, size;

  void run(Pool& pool) const {
    pool.run_rows(tokens, heads * size, [&](Int token) {
      for (Int head = 0; head < heads; head++) {
        const float* from = x.head(head)[token];
        float* to = out.head(head)[token];
        for_vectors(size, [&] VECTOR_BODY {
          Floats values = load(from + at, lanes);
          if (GATES) values = load(to + at, lanes) / (1.f + exp(min(splat(87.f), -values)));
          store(to + at, values, lanes);
        });
      }
    });
  }
};

OPERATION(add_scaled, AddScaled);
OPERATION(soft_cap, SoftCap);
OPERATION(copy_heads, MapHeads<false>);
OPERATION(gate_heads, MapHeads<true>);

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

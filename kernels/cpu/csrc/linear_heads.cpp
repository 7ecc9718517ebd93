#include "by_head.h"
#include "matrix.h"

struct LinearHeads {
  ByHead x, out;
  Int tokens, heads;
  const Matrix* matrices;

  void run(Pool& pool) const {
    pool.run(heads, [&](Int head) {
      const Matrix& matrix = matrices[head];
      Rows prepared{scratch(tokens * matrix.prepared_width()), matrix.prepared_width()};
      for (Int token = 0; token < tokens; token++)
        matrix.prepare(x.head(head)[token], prepared[token]);
      for (Int panel = 0; panel < matrix.panels(); panel++) {
        Int next = (panel + 1) % matrix.panels();
        matrix.multiply(prepared, tokens, panel, out.head(head).from(0, panel * TILE_WIDTH),
                        next ? matrix : matrices[(head + 1) % heads], next);
      }
    });
  }
};

OPERATION(linear_heads, LinearHeads);

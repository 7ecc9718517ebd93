// Looks up token embeddings, which are rows of a packed matrix.
#include "matrix.h"

struct Embed {
  const int32_t* tokens;
  Int count;
  Matrix table;
  double scale;
  Rows out;

  void run(Pool& pool) const {
    pool.run_rows(count, 16 * table.inputs, [&](Int row) {  // each value is a cache miss
      table.read_row(std::clamp<Int>(tokens[row], 0, table.outputs - 1), scale, out[row]);
    });
  }
};

OPERATION(embed, Embed);

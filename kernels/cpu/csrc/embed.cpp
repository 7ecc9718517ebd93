#include "matrix.h"

struct Embed {
  const int32_t* tokens;
  Int count;
  Matrix table;
  double scale;
  Rows out;

  void run(Pool& pool) const {
    pool.run_rows(count, 16 * table.inputs, [&](Int row) {  // each value is a cache miss
      auto column = table.column(std::clamp<Int>(tokens[row], 0, table.outputs - 1));
      for_vectors(table.inputs, [&] VECTOR_BODY {
        Weight gathered[LANES] = {};
        for (Int lane = 0; lane < lanes; lane++) gathered[lane] = column[at + lane];
        store(out[row] + at, load(gathered) * float(scale), lanes);
      });
    });
  }
};

OPERATION(embed, Embed);

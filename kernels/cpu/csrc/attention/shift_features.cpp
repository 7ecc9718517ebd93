// Hands each token the features of the one before it, by the rules of kernels/drafting.py.
#include "../core/operation.h"

struct ShiftFeatures {
  Rows features, tails, out;
  Int width;
  // `PagedKV` in kernels/interface.py explains these four arrays.
  const int32_t *starts, *lengths, *table_starts, *tables;
  Int num_seqs, block_size;

  void run(Pool& pool) const {
    pool.run_rows(num_seqs, width, [&](Int seq) { shift(seq); });
  }

  void shift(Int seq) const {
    const int32_t* table = tables + table_starts[seq];
    Int first = starts[seq], end = starts[seq + 1];
    for (Int token = first; token < end; token++) {
      Int position = lengths[seq] - (end - token);
      if (token > first)
        std::copy_n(features[token - 1], width, out[token]);
      else if (position > 0)
        std::copy_n(tails[table[(position - 1) / block_size]], width, out[token]);
      else
        std::fill_n(out[token], width, 0.0f);
      if (token == end - 1 || (position + 1) % block_size == 0)
        std::copy_n(features[token], width, tails[table[position / block_size]]);
    }
  }
};

OPERATION(shift_features, ShiftFeatures);

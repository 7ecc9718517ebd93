// Computes each row's logprob of its chosen token, and its best alternatives.
#include "scores.h"

struct Logprobs {
  Rows logits;
  Int rows, vocabulary;
  const int32_t *tokens, *counts;
  float* chosen;
  RowsOf<int32_t> top_tokens;
  Rows top_values;

  void run(Pool& pool) const {
    pool.run(rows, [&](Int row) {
      if (tokens[row] < 0 || counts[row] < 0) return;
      Scores scores(logits[row], vocabulary);
      auto best = scores.best(std::max(counts[row], 1));
      float peak = scores[best[0]], log_mass = __builtin_log(scores.mass(-INF, peak, 1));
      auto logprob = [&](Int token) {
        return peak == -INF ? -INF : scores[token] - peak - log_mass;
      };
      chosen[row] = logprob(tokens[row]);
      for (Int rank = 0; rank < std::min<Int>(counts[row], vocabulary); rank++) {
        top_tokens[row][rank] = best[rank];
        top_values[row][rank] = logprob(best[rank]);
      }
    });
  }
};

OPERATION(logprobs, Logprobs);

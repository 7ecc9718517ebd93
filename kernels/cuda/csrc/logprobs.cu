// Computes each row's logprob of its chosen token, and its best alternatives. A block handles one
// row.

extern "C" __global__ void __launch_bounds__(1024) logprobs(
    const float* logits, long long logits_stride, int vocabulary, const int* tokens,
    const int* counts, float* chosen, int* top_tokens, long long top_tokens_stride,
    float* top_values, long long top_values_stride) {
  const int row = blockIdx.x, count = counts[row];
  if (tokens[row] < 0 || count < 0) return;
  const Scores scores{logits + row * logits_stride, vocabulary};

  Rank mine = scores.best_of_thread();
  Rank leader = block_reduce(mine, Max());
  const float best = score_of(leader);
  float mass = 0;
  scores.each([&](float score, int) { mass += __expf(score - best); });
  const float log_mass = logf(block_reduce(mass, Sum()));
  const auto logprob = [&](float score) { return cleaned(score - best - log_mass); };
  if (threadIdx.x == 0) chosen[row] = logprob(scores[tokens[row]]);

  for (int index = 0; index < count; ++index) {
    if (threadIdx.x == 0) {
      top_tokens[row * top_tokens_stride + index] = token_of(leader);
      top_values[row * top_values_stride + index] = logprob(score_of(leader));
    }
    // Only the leader's thread needs a new best token. The whole block looks for it.
    const int owner = token_of(leader) % blockDim.x;
    Rank next = 0;
    for (int token = owner + threadIdx.x * blockDim.x; token < vocabulary;
         token += blockDim.x * blockDim.x) {
      const Rank rank = rank_of(scores[token], token);
      if (rank < leader) next = Max()(next, rank);
    }
    next = block_reduce(next, Max());
    if (threadIdx.x == owner) mine = next;
    leader = block_reduce(mine, Max());
  }
}

// Sampling and draft verification, by the rules of kernels/sampling.py. `sample_rows` samples all
// logits rows at once, as if every draft were accepted. `verify_sequences` then goes through each
// sequence's rows in order.

struct SamplingMetadata {
  const int* starts;
  const int* drafts;
  const int* modes;
  const int* positions;
  const long long* keys;
  const float* temperatures;
  const int* top_ks;
  const float* top_ps;
  const float* min_ps;
  const float* repetition_penalties;
  const float* frequency_penalties;
  const float* presence_penalties;
  const int* prompt_lengths;
  const int* min_lengths;
  const int* max_lengths;
  const int* stop_starts;
  const int* stops;
  const int* bias_starts;
  const int* bias_tokens;
  const float* biases;
  const int* history_starts;
  const int* history;
  const int* mask_rows;
  const int* masks;
};

// How a logits row ranks its draft, as bit flags. KEPT means that the draft is acceptable.
enum Standing { KEPT = 1, FIRST_CHOICE = 2, SECOND_CHOICE = 4 };

// Returns the sequence that owns a logits row, or `num_seqs` for a row beyond them all.
__device__ int sequence_of(int row, const int* starts, int num_seqs) {
  int low = 0, high = num_seqs;
  while (low < high) {
    const int middle = (low + high + 1) / 2;
    if (starts[middle] <= row) low = middle;
    else high = middle - 1;
  }
  return low;
}

// Calls visit(token, index) for each token of tokens[begin:end], then waits for the block.
// A stray id is ignored: writing out of bounds would end every request on the device.
template <class Visit>
__device__ void each_listed(const int* tokens, int begin, int end, int vocabulary, Visit visit) {
  for (int at = begin + threadIdx.x; at < end; at += blockDim.x)
    if (u32(tokens[at]) < u32(vocabulary)) visit(tokens[at], at);
  __syncthreads();
}

// Leaves in `tally` how often each token follows the prompt, plus a half if the prompt has it.
// Sums of such values are exact in any order.
__device__ void tally_history(
    const SamplingMetadata& meta, int seq, int row, int vocabulary, float* tally) {
  for (int token = threadIdx.x; token < vocabulary; token += blockDim.x) tally[token] = 0;
  __syncthreads();
  const int begin = meta.history_starts[seq], end = meta.history_starts[seq + 1];
  const int output = begin + min(meta.prompt_lengths[seq], end - begin);
  const auto mark = [&](int token, int) { tally[token] = 0.5f; };
  const auto count = [&](int token, int) { atomicAdd(&tally[token], 1.0f); };
  each_listed(meta.history, begin, output, vocabulary, mark);
  each_listed(meta.history, output, end, vocabulary, count);
  each_listed(meta.drafts, meta.starts[seq], row, vocabulary, count);
}

// Whether a row has penalties, biases or masks. Most have none, and their logits are read in place.
__device__ bool is_adjusted(const SamplingMetadata& meta, int seq, int row, int position) {
  // Unlike `||`, `|` lets all these loads be in flight together.
  return (meta.history_starts[seq] < meta.history_starts[seq + 1]) |
         (meta.bias_starts[seq] < meta.bias_starts[seq + 1]) |
         (position < meta.min_lengths[seq]) | (meta.mask_rows[row] >= 0);
}

// Applies penalties, biases and masks (steps 1 to 3).
__device__ Scores adjusted(
    Scores logits, const SamplingMetadata& meta, int seq, int row, int position, float* scratch) {
  const int size = logits.size, mask_row = meta.mask_rows[row];
  const int bias_begin = meta.bias_starts[seq], bias_end = meta.bias_starts[seq + 1];
  const bool penalises = meta.history_starts[seq] < meta.history_starts[seq + 1];
  const bool bans_stops = position < meta.min_lengths[seq];
  if (penalises) tally_history(meta, seq, row, size, scratch);
  const float repetition = meta.repetition_penalties[seq];
  const float frequency = meta.frequency_penalties[seq], presence = meta.presence_penalties[seq];
  const int* mask = mask_row < 0 ? nullptr : meta.masks + mask_row * ((size + 31LL) / 32);
  logits.each([&](float score, int token) {
    const float tally = penalises ? scratch[token] : 0;
    if (tally > 0) {
      // __fmul_rn is never fused with an addition, so these round as on the other back ends.
      score = score > 0 ? score / repetition : __fmul_rn(score, repetition);
      if (tally >= 1) score = score - __fmul_rn(floorf(tally), frequency) - presence;
    }
    scratch[token] = mask && !(u32(mask[token / 32]) >> token % 32 & 1) ? NEVER : score;
  });
  __syncthreads();
  each_listed(meta.bias_tokens, bias_begin, bias_end, size,
              [&](int token, int at) { scratch[token] += meta.biases[at]; });
  if (bans_stops)
    each_listed(meta.stops, meta.stop_starts[seq], meta.stop_starts[seq + 1], size,
                [&](int token, int) { scratch[token] = NEVER; });
  return {scratch, size};
}

struct Noise {
  u64 state;

  __device__ Noise(u64 key, int position) {
    state = key + position * 0x9E3779B97F4A7C15ULL;
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9ULL;
    state = (state ^ state >> 27) * 0x94D049BB133111EBULL;
    state ^= state >> 31;
  }

  __device__ static u32 mix(u32 h) {
    h = (h ^ h >> 16) * 0x85EBCA6BU;
    h = (h ^ h >> 13) * 0xC2B2AE35U;
    return h ^ h >> 16;
  }

  __device__ u32 hash(int token) const { return mix(mix(token ^ u32(state)) + u32(state >> 32)); }

  __device__ static float of(u32 hash) {
    return -logf(-log1pf(-fminf((float(hash) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f)));
  }

  // The noise is below -log(v), and v is at least 2 ** -(leading zeros + 1). 0.7 exceeds log(2).
  __device__ static float bound(u32 hash) { return 0.7f * (__clz(hash) + 1); }
};

// Steps 4 to 6, for a temperature above 0.
struct Sampler {
  Scores scores;
  Rank top;
  float temperature, top_p, min_p;
  float least;  // the lowest score that top-k keeps

  __device__ float z(float score) const { return (score - score_of(top)) / temperature; }

  __device__ float noisy(float score, u32 hash) const { return cleaned(z(score) + Noise::of(hash)); }

  __device__ bool passes_top_k_and_min_p(float score) const {
    return score > NEVER && score >= least && expf(z(score)) >= min_p;
  }

  __device__ bool passes_top_p(float candidate) const {
    const float best = score_of(top), sharpness = 1 / temperature;
    if (top_p >= 1 || candidate == best) return true;
    float total = 0, above = 0;
    scores.each([&](float score, int) {
      const float mass = __expf((score - best) * sharpness);
      if (score >= least) total += mass;
      if (score > candidate) above += mass;
    });
    above = block_reduce(above, Sum());
    return above < top_p * block_reduce(total, Sum());
  }

  __device__ bool keeps(float score) const {
    return passes_top_k_and_min_p(score) && passes_top_p(score);
  }

  // Gumbel-max over the scores above `floor`. A cheap bound spares most tokens their logarithms.
  __device__ int race(Noise noise, float floor) const {
    const float best = score_of(top), sharpness = 1 / temperature;
    Rank leader = rank_of(cleaned(Noise::of(noise.hash(token_of(top)))), token_of(top));
    float lead = score_of(leader);
    scores.each([&](float score, int token) {
      if (score <= floor || score < least) return;
      const u32 hash = noise.hash(token);
      if ((score - best) * sharpness + Noise::bound(hash) < lead) return;
      if (!passes_top_k_and_min_p(score)) return;
      leader = Max()(leader, rank_of(noisy(score, hash), token));
      lead = score_of(leader);
    });
    return token_of(block_reduce(leader, Max()));
  }

  // Top-p needs no threshold. A winner that it keeps has beaten all else that it keeps; one that
  // it drops rules out every lower score. That takes about 1 + log(1 / p) races.
  __device__ int winner(Noise noise) const {
    for (float floor = NEVER;;) {
      const int token = race(noise, floor);
      floor = scores[token];
      if (passes_top_p(floor)) return token;
    }
  }
};

// A block takes every gridDim.x-th row, so that `scratch` needs room only for each block. If
// `slices` is not 0, the kernels of survey.cu have run with that many.
extern "C" __global__ void __launch_bounds__(1024) sample_rows(
    const float* logits, long long logits_stride, int vocabulary, int num_rows,
    SamplingMetadata meta, int num_seqs, int strategy, int window,
    long long* surveys, int slices, float* scratch, long long scratch_stride,
    int* winners, int* standings, int* tokens) {
  await_inputs();
  scratch += blockIdx.x * scratch_stride;
  for (int row = blockIdx.x; row < num_rows; row += gridDim.x) {
    if (threadIdx.x == 0) tokens[row] = -1;
    const int seq = sequence_of(row, meta.starts, num_seqs);
    if (seq == num_seqs) continue;
    const int position = meta.positions[seq] + row - meta.starts[seq];
    Scores scores{logits + row * logits_stride, vocabulary};
    const Survey* survey = nullptr;
    if (is_adjusted(meta, seq, row, position))
      scores = adjusted(scores, meta, seq, row, position, scratch);
    else if (slices)
      survey = &Survey::of(surveys, row);
    const Rank top = survey ? survey->top(slices) : block_reduce(scores.best_of_thread(), Max());

    const int draft = meta.drafts[row];
    const bool weighs_draft = strategy == NUCLEUS && u32(draft) < u32(vocabulary);
    const float draft_score = weighs_draft ? scores[draft] : NEVER;
    const float temperature = strategy == GREEDY ? 0 : meta.temperatures[seq];
    int winner = score_of(top) > NEVER ? token_of(top) : -1;
    int standing = draft == winner ? KEPT : 0;
    if (temperature > 0 && winner >= 0) {
      const int k = meta.top_ks[seq];
      const bool has_top_k = 0 < k && k < vocabulary;
      const float least = has_top_k ? scores.kth_highest(k) : NEVER;
      const Sampler sampler{scores, top, temperature, meta.top_ps[seq], meta.min_ps[seq], least};
      winner = -1;
      if (survey && !has_top_k)
        winner = survey->winner(scores, slices, score_of(top), 1 / temperature, sampler.top_p);
      if (winner < 0) winner = sampler.winner(Noise(meta.keys[seq], position));
      standing = draft == winner || sampler.keeps(draft_score) ? KEPT : 0;
    }
    if (window > 0 && draft_score > NEVER) {
      const int above = scores.count_above(rank_of(draft_score, draft));
      standing |= above == 0 ? FIRST_CHOICE : above == 1 ? SECOND_CHOICE : 0;
    }
    if (threadIdx.x == 0) winners[row] = winner, standings[row] = standing;
    __syncthreads();  // the next row overwrites `scratch`
  }
}

// Whether a draft is the second choice, and the next `window` drafts are first choices. `last` is
// the sequence's last logits row, which has no draft.
__device__ bool is_backed_runner_up(const int* standings, int row, int last, int window) {
  if (window >= last - row || !(standings[row] & SECOND_CHOICE)) return false;
  for (int ahead = 1; ahead <= window; ++ahead)
    if (!(standings[row + ahead] & FIRST_CHOICE)) return false;
  return true;
}

__device__ bool is_stop(const SamplingMetadata& meta, int seq, int token) {
  for (int at = meta.stop_starts[seq]; at < meta.stop_starts[seq + 1]; ++at)
    if (meta.stops[at] == token) return true;
  return false;
}

// Each thread verifies one sequence's drafts and emits its tokens.
extern "C" __global__ void __launch_bounds__(32) verify_sequences(
    SamplingMetadata meta, int num_seqs, int strategy, int window, const int* winners,
    const int* standings, int* tokens, int* counts) {
  await_inputs();
  const int seq = blockIdx.x * blockDim.x + threadIdx.x;
  if (seq >= num_seqs) return;
  const int first = meta.starts[seq], last = meta.starts[seq + 1] - 1;
  const bool refuses = strategy == REJECT_ALL || meta.modes[seq] == REFUSE;

  int count = 0;
  for (int row = first; row <= last && winners[row] >= 0; ++row) {
    const bool accepted = !refuses && row < last &&
                          (strategy == ACCEPT_ALL || standings[row] & KEPT ||
                           is_backed_runner_up(standings, row, last, window));
    const int token = tokens[row] = accepted ? meta.drafts[row] : winners[row];
    ++count;
    if (strategy != ACCEPT_ALL && is_stop(meta, seq, token)) break;
    if (!accepted || meta.positions[seq] + count >= meta.max_lengths[seq]) break;
  }
  counts[seq] = count;
}

// The rules of kernels/sampling.py. `judge_draws` treats all draws at once, as if every draft were
// accepted; `verify_rows` then walks each row.

struct Draws {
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

// What a draw makes of its draft, as bits.
enum Standing { KEPT = 1, FIRST_CHOICE = 2, SECOND_CHOICE = 4 };

// The last row that starts at or before the draw: `rows` itself for a draw beyond them all.
__device__ int row_of(int draw, const int* starts, int rows) {
  int low = 0, high = rows;
  while (low < high) {
    const int middle = (low + high + 1) / 2;
    if (starts[middle] <= draw) low = middle;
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
__device__ void tally_history(const Draws& draws, int row, int draw, int vocabulary, float* tally) {
  for (int token = threadIdx.x; token < vocabulary; token += blockDim.x) tally[token] = 0;
  __syncthreads();
  const int begin = draws.history_starts[row], end = draws.history_starts[row + 1];
  const int output = begin + min(draws.prompt_lengths[row], end - begin);
  const auto mark = [&](int token, int) { tally[token] = 0.5f; };
  const auto count = [&](int token, int) { atomicAdd(&tally[token], 1.0f); };
  each_listed(draws.history, begin, output, vocabulary, mark);
  each_listed(draws.history, output, end, vocabulary, count);
  each_listed(draws.drafts, draws.starts[row], draw, vocabulary, count);
}

// Steps 1 to 3. Most draws need none of them, and read their logits in place.
__device__ Scores adjusted(
    Scores logits, const Draws& draws, int row, int draw, int position, float* scratch) {
  const int size = logits.size, mask_row = draws.mask_rows[draw];
  const int bias_begin = draws.bias_starts[row], bias_end = draws.bias_starts[row + 1];
  const bool penalises = draws.history_starts[row] < draws.history_starts[row + 1];
  const bool bans_stops = position < draws.min_lengths[row];
  if (!penalises && !bans_stops && mask_row < 0 && bias_begin == bias_end) return logits;

  if (penalises) tally_history(draws, row, draw, size, scratch);
  const float repetition = draws.repetition_penalties[row];
  const float frequency = draws.frequency_penalties[row], presence = draws.presence_penalties[row];
  const int* mask = mask_row < 0 ? nullptr : draws.masks + mask_row * ((size + 31LL) / 32);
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
  each_listed(draws.bias_tokens, bias_begin, bias_end, size,
              [&](int token, int at) { scratch[token] += draws.biases[at]; });
  if (bans_stops)
    each_listed(draws.stops, draws.stop_starts[row], draws.stop_starts[row + 1], size,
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
      leader = Max()(leader, rank_of(cleaned(z(score) + Noise::of(hash)), token));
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

// A block takes every gridDim.x-th draw, so that `scratch` needs a row per block, not per draw.
extern "C" __global__ void __launch_bounds__(1024) judge_draws(
    const float* logits, long long logits_stride, int vocabulary, int count, Draws draws, int rows,
    int strategy, int window, float* scratch, long long scratch_stride,
    int* winners, int* standings, int* tokens) {
  scratch += blockIdx.x * scratch_stride;
  for (int draw = blockIdx.x; draw < count; draw += gridDim.x) {
    if (threadIdx.x == 0) tokens[draw] = -1;
    const int row = row_of(draw, draws.starts, rows);
    if (row == rows || draws.modes[row] == SKIP) continue;
    const int position = draws.positions[row] + draw - draws.starts[row];
    const Scores scores = adjusted(
        {logits + draw * logits_stride, vocabulary}, draws, row, draw, position, scratch);
    const Rank top = block_reduce(scores.best_of_thread(), Max());

    const int draft = draws.drafts[draw];
    const bool weighs_draft = strategy == NUCLEUS && u32(draft) < u32(vocabulary);
    const float draft_score = weighs_draft ? scores[draft] : NEVER;
    const float temperature = strategy == GREEDY ? 0 : draws.temperatures[row];
    int winner = score_of(top) > NEVER ? token_of(top) : -1;
    int standing = draft == winner ? KEPT : 0;
    if (temperature > 0 && winner >= 0) {
      const int k = draws.top_ks[row];
      const float least = 0 < k && k < vocabulary ? scores.kth_highest(k) : NEVER;
      const Sampler sampler{scores, top, temperature, draws.top_ps[row], draws.min_ps[row], least};
      winner = sampler.winner(Noise(draws.keys[row], position));
      standing = draft == winner || sampler.keeps(draft_score) ? KEPT : 0;
    }
    if (window > 0 && draft_score > NEVER) {
      const int above = scores.count_above(rank_of(draft_score, draft));
      standing |= above == 0 ? FIRST_CHOICE : above == 1 ? SECOND_CHOICE : 0;
    }
    if (threadIdx.x == 0) winners[draw] = winner, standings[draw] = standing;
    __syncthreads();  // the next draw overwrites `scratch`
  }
}

// `last` is the row's draw that has no draft.
__device__ bool is_backed_runner_up(const int* standings, int draw, int last, int window) {
  if (window >= last - draw || !(standings[draw] & SECOND_CHOICE)) return false;
  for (int ahead = 1; ahead <= window; ++ahead)
    if (!(standings[draw + ahead] & FIRST_CHOICE)) return false;
  return true;
}

__device__ bool is_stop(const Draws& draws, int row, int token) {
  for (int at = draws.stop_starts[row]; at < draws.stop_starts[row + 1]; ++at)
    if (draws.stops[at] == token) return true;
  return false;
}

// A thread walks one row.
extern "C" __global__ void __launch_bounds__(32) verify_rows(
    Draws draws, int rows, int strategy, int window, const int* winners, const int* standings,
    int* tokens, int* counts, int* reasons) {
  const int row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= rows) return;
  const int first = draws.starts[row], last = draws.starts[row + 1] - 1;
  const bool refuses = strategy == REJECT_ALL || draws.modes[row] == REFUSE;

  int count = 0, reason = NONE;
  bool accepted = draws.modes[row] != SKIP;
  for (int draw = first; draw <= last && accepted && reason == NONE; ++draw) {
    if (winners[draw] < 0) {
      reason = NO_TOKEN;
      break;
    }
    accepted = !refuses && draw < last &&
               (strategy == ACCEPT_ALL || standings[draw] & KEPT ||
                is_backed_runner_up(standings, draw, last, window));
    const int token = tokens[draw] = accepted ? draws.drafts[draw] : winners[draw];
    ++count;
    if (strategy != ACCEPT_ALL && is_stop(draws, row, token)) reason = STOP;
    else if (draws.positions[row] + count >= draws.max_lengths[row]) reason = LENGTH;
  }
  counts[row] = count;
  reasons[row] = reason;
}

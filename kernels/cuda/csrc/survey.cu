// Spreads most of the work of sampling a long row over many blocks, before `sample_rows` runs.
// blockIdx.x is the row, and blockIdx.y takes a slice of it. The slices depend on the vocabulary
// alone, so no bit depends on the batch. Rows whose logits are adjusted are left out.
//
// `measure_slices` finds the top score and the total mass. `shortlist_slices` then lists every token
// whose noisy score is near enough to the top to win, and `weigh_slices` sums the mass above those
// that the first few races of `Sampler::winner` would pick.

// A block's slice of a row.
struct Slice {
  Scores scores = {};
  int first;  // token
  int seq, position;
  float temperature;
  bool is_raced = false;  // whether the row takes a shortlist

  __device__ Slice(const float* logits, long long stride, int vocabulary,
                   const SamplingMetadata& meta, int num_seqs, int strategy) {
    const int row = blockIdx.x;
    seq = sequence_of(row, meta.starts, num_seqs);
    if (seq == num_seqs) return;
    position = meta.positions[seq] + row - meta.starts[seq];
    temperature = strategy == GREEDY ? 0 : meta.temperatures[seq];
    const int k = meta.top_ks[seq];
    if (is_adjusted(meta, seq, row, position)) return;
    first = blockIdx.y * vocabulary / gridDim.y;
    scores = {logits + row * stride + first, int((blockIdx.y + 1) * vocabulary / gridDim.y) - first};
    is_raced = temperature > 0 && !(0 < k && k < vocabulary);
  }
};

extern "C" __global__ void __launch_bounds__(256) measure_slices(
    const float* logits, long long logits_stride, int vocabulary, SamplingMetadata meta,
    int num_seqs, int strategy, long long* surveys) {
  await_inputs();
  const Slice slice(logits, logits_stride, vocabulary, meta, num_seqs, strategy);
  if (!slice.scores.size) return;
  const Rank top = block_reduce(slice.scores.best_of_thread(), Max());
  const float best = score_of(top);
  float mass = 0;
  if (slice.is_raced && best > NEVER) {
    const float sharpness = 1 / slice.temperature;
    slice.scores.each([&](float score, int) { mass += __expf((score - best) * sharpness); });
    mass = block_reduce(mass, Sum());
  }
  if (threadIdx.x) return;
  Survey& survey = Survey::of(surveys, blockIdx.x);
  survey.tops[blockIdx.y] = rank_of(best, slice.first + token_of(top));
  survey.masses[blockIdx.y] = mass;
  if (blockIdx.y == 0) survey.listed = 0;
}

extern "C" __global__ void __launch_bounds__(256) shortlist_slices(
    const float* logits, long long logits_stride, int vocabulary, SamplingMetadata meta,
    int num_seqs, int strategy, long long* surveys) {
  // The number of tokens whose noisy score exceeds log(total mass / n) is at most Poisson(n).
  constexpr float USUALLY_LISTED = 12;
  await_inputs();
  const Slice slice(logits, logits_stride, vocabulary, meta, num_seqs, strategy);
  if (!slice.is_raced) return;
  Survey& survey = Survey::of(surveys, blockIdx.x);
  const Rank top = survey.top(gridDim.y);
  const float best = score_of(top), sharpness = 1 / slice.temperature;
  const float bar = logf(survey.total_mass(gridDim.y, best, sharpness) / USUALLY_LISTED);
  const Sampler sampler{slice.scores, top, slice.temperature, 1, meta.min_ps[slice.seq], NEVER};
  const Noise noise(meta.keys[slice.seq], slice.position);
  slice.scores.each([&](float score, int index) {
    const u32 hash = noise.hash(slice.first + index);
    if ((score - best) * sharpness + Noise::bound(hash) < bar) return;
    const float noisy = sampler.noisy(score, hash);
    if (!(noisy >= bar) || !sampler.passes_top_k_and_min_p(score)) return;
    const int at = atomicAdd(&survey.listed, 1);
    if (at < WARP) survey.shortlist[at] = rank_of(noisy, slice.first + index);
  });
}

extern "C" __global__ void __launch_bounds__(256) weigh_slices(
    const float* logits, long long logits_stride, int vocabulary, SamplingMetadata meta,
    int num_seqs, int strategy, long long* surveys) {
  await_inputs();
  const Slice slice(logits, logits_stride, vocabulary, meta, num_seqs, strategy);
  if (!slice.is_raced || meta.top_ps[slice.seq] >= 1) return;
  Survey& survey = Survey::of(surveys, blockIdx.x);
  const float best = score_of(survey.top(gridDim.y)), sharpness = 1 / slice.temperature;
  const Races races = survey.races({logits + blockIdx.x * logits_stride, vocabulary});
  float above[RACES] = {};
  slice.scores.each([&](float score, int) {
    const float mass = __expf((score - best) * sharpness);
    EACH_RACE(race) if (score > races.scores[race]) above[race] += mass;
  });
  EACH_RACE(race) {
    const float sum = block_reduce(above[race], Sum());
    if (threadIdx.x == 0) survey.above[race][blockIdx.y] = sum;
  }
}

// Sampling and draft verification, by the rules of kernels/sampling.py. The logits rows are sampled
// in parallel, each as if the drafts before it were accepted. Then each sequence's drafts are
// verified in order.
#include "gumbel.h"

template <class T>
struct Slice {
  const T *first, *last;

  const T* begin() const { return first; }
  const T* end() const { return last; }
};

struct SamplingMetadata {
  const int32_t *starts, *drafts, *modes, *positions;
  const uint64_t* keys;
  const float* temperatures;
  const int32_t* top_ks;
  const float *top_ps, *min_ps, *repetition_penalties, *frequency_penalties, *presence_penalties;
  const int32_t *prompt_lengths, *min_lengths, *max_lengths, *stop_starts, *stops;
  const int32_t *bias_starts, *bias_tokens;
  const float* biases;
  const int32_t *history_starts, *history, *mask_rows;
  const uint32_t* masks;

  Slice<int32_t> stops_of(Int seq) const {
    return {stops + stop_starts[seq], stops + stop_starts[seq + 1]};
  }
  Int position(Int seq, Int row) const { return positions[seq] + row - starts[seq]; }
};

struct Sample {
  enum Strategy : Int { TARGET_MATCH, GREEDY, NUCLEUS, REJECT_ALL, ACCEPT_ALL };
  enum Mode { VERIFY, REFUSE };

  // What sampling found for one logits row. `winner` is -1 if the row allows no token.
  struct RowResult {
    int32_t winner = -1;
    bool keeps_draft = false;
    int draft_rank = -1;  // 0 or 1 if the draft is the first or second choice
  };

  Rows logits;
  Int vocabulary;
  SamplingMetadata meta;
  Int num_seqs;
  Strategy strategy;
  Int window;
  int32_t *tokens, *counts;
  Int token_slots;

  void run(Pool& pool) const {
    if (!num_seqs) return;
    std::vector<RowResult> results(meta.starts[num_seqs]);
    pool.run(results.size(), [&](Int row) {
      Int seq = std::upper_bound(meta.starts, meta.starts + num_seqs, row) - meta.starts - 1;
      if (seq >= 0) results[row] = sample_row(seq, row);
    });
    std::fill_n(tokens, token_slots, -1);
    for (Int seq = 0; seq < num_seqs; seq++) {
      counts[seq] = 0;
      verify(seq, results.data());
    }
  }

  bool is_token(Int token) const { return 0 <= token && token < vocabulary; }

  RowResult sample_row(Int seq, Int row) const {
    Scores scores(logits[row], vocabulary);
    penalise(scores, seq, row);
    constrain(scores, seq, row);
    auto best = scores.best(strategy == NUCLEUS && window ? 2 : 1);
    if (scores[best[0]] == -INF) return {};

    int32_t draft = meta.drafts[row];
    RowResult result{best[0], draft == best[0]};
    for (size_t rank = 0; rank < best.size(); rank++)
      if (best[rank] == draft && scores[draft] > -INF) result.draft_rank = rank;
    float temperature = strategy == GREEDY ? 0 : meta.temperatures[seq];
    if (temperature == 0) return result;

    GumbelSampler sampler(scores, best[0], temperature, meta.top_ks[seq], meta.top_ps[seq],
                          meta.min_ps[seq]);
    result.winner = sampler.winner(Noise(meta.keys[seq], meta.position(seq, row)));
    result.keeps_draft = strategy == NUCLEUS && is_token(draft) && sampler.keeps(scores[draft]);
    return result;
  }

  // Applies the repetition, frequency and presence penalties (step 1).
  void penalise(const Scores& scores, Int seq, Int row) const {
    Slice<int32_t> history{meta.history + meta.history_starts[seq],
                           meta.history + meta.history_starts[seq + 1]};
    if (history.first == history.last) return;
    thread_local std::vector<int32_t> tallies;  // 0 if unseen, else 1 + uses after the prompt
    tallies.resize(vocabulary);
    std::vector<int32_t> seen;
    Int position = 0;
    for (auto part : {history, {meta.drafts + meta.starts[seq], meta.drafts + row}})
      for (int32_t token : part) {
        bool generated = position++ >= meta.prompt_lengths[seq];
        if (!is_token(token)) continue;
        if (!tallies[token]) seen.push_back(token);
        tallies[token] = std::max(tallies[token], 1) + generated;
      }
    float repetition = meta.repetition_penalties[seq];
    for (int32_t token : seen) {
      float score = scores[token], uses = tallies[token] - 1;
      score = score > 0 ? score / repetition : score * repetition;
      score -= uses * meta.frequency_penalties[seq];
      scores[token] = cleaned(score - (uses > 0) * meta.presence_penalties[seq]);
      tallies[token] = 0;
    }
  }

  // Applies the logit bias, the mask and the minimum length (steps 2 and 3).
  void constrain(const Scores& scores, Int seq, Int row) const {
    for (Int i = meta.bias_starts[seq]; i < meta.bias_starts[seq + 1]; i++)
      if (Int token = meta.bias_tokens[i]; is_token(token))
        scores[token] = cleaned(scores[token] + meta.biases[i]);
    if (meta.mask_rows[row] >= 0) {
      const uint32_t* mask = meta.masks + meta.mask_rows[row] * ceil_div(vocabulary, 32);
      Words bits = (Words{} + 1) << Words(lane_numbers());
      for (Int at = 0; at < vocabulary; at += LANES)
        store(&scores[at],
              (bits & mask[at / 32] >> at % 32) != 0 ? load(&scores[at]) : splat(-INF));
    }
    if (meta.position(seq, row) < meta.min_lengths[seq])
      for (int32_t token : meta.stops_of(seq))
        if (is_token(token)) scores[token] = -INF;
  }

  // Emits the sequence's accepted drafts, and then one more token unless it has ended.
  void verify(Int seq, const RowResult* results) const {
    auto stops = meta.stops_of(seq);
    for (Int row = meta.starts[seq]; row < meta.starts[seq + 1]; row++) {
      if (results[row].winner < 0) return;
      bool accepted = accepts(seq, row, results);
      int32_t token = tokens[row] = accepted ? meta.drafts[row] : results[row].winner;
      counts[seq]++;
      if (strategy != ACCEPT_ALL && std::count(stops.first, stops.last, token)) return;
      if (meta.position(seq, row) + 1 >= meta.max_lengths[seq]) return;
      if (!accepted) return;
    }
  }

  bool accepts(Int seq, Int row, const RowResult* results) const {
    Int last = meta.starts[seq + 1] - 1;
    const RowResult* current = results + row;
    if (row == last || strategy == REJECT_ALL || meta.modes[seq] == REFUSE) return false;
    if (strategy != NUCLEUS) return strategy == ACCEPT_ALL || meta.drafts[row] == current->winner;
    if (current->keeps_draft) return true;
    if (!window || current->draft_rank != 1 || row + window >= last) return false;
    return std::all_of(current + 1, current + 1 + window,
                       [](auto& next) { return next.draft_rank == 0; });
  }
};

OPERATION(sample, Sample);

// Writes the scores that `Sample` draws from, over the temperature. Dropped tokens get -inf.
struct ProcessLogits {
  Rows logits;
  Int vocabulary;
  SamplingMetadata meta;
  Int num_seqs;
  Sample::Strategy strategy;
  Rows out;

  void run(Pool& pool) const {
    const Sample rules{logits, vocabulary, meta, num_seqs, strategy};
    pool.run(meta.starts[num_seqs], [&](Int row) {
      Int seq = std::upper_bound(meta.starts, meta.starts + num_seqs, row) - meta.starts - 1;
      if (seq < 0) return;
      Scores scores(logits[row], vocabulary);
      rules.penalise(scores, seq, row);
      rules.constrain(scores, seq, row);
      Int best = scores.best(1)[0];
      float temperature = strategy == Sample::GREEDY ? 0 : meta.temperatures[seq], lowest = -INF;
      if (temperature == 0)
        temperature = 1;
      else if (scores[best] > -INF)
        lowest = GumbelSampler(scores, best, temperature, meta.top_ks[seq], meta.top_ps[seq],
                               meta.min_ps[seq])
                     .lowest_kept();
      float* processed = out[row];
      for_vectors(vocabulary, [&] VECTOR_BODY {
        Floats values = load(&scores[at]);
        store(processed + at, values >= lowest ? values / temperature : splat(-INF), lanes);
      });
    });
  }
};

OPERATION(process_logits, ProcessLogits);

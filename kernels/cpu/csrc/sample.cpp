// Sampling and verification, by the rules of draws.py. Draws are judged in parallel, each as if the
// drafts before it were accepted; then each row walks its own.
#include "gumbel.h"

template <class T>
struct Slice {
  const T *first, *last;

  const T* begin() const { return first; }
  const T* end() const { return last; }
};

struct Draws {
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

  Slice<int32_t> stops_of(Int row) const {
    return {stops + stop_starts[row], stops + stop_starts[row + 1]};
  }
  Int position(Int row, Int draw) const { return positions[row] + draw - starts[row]; }
};

struct Sample {
  enum Strategy : Int { TARGET_MATCH, GREEDY, NUCLEUS, REJECT_ALL, ACCEPT_ALL };
  enum Mode { SKIP, VERIFY, REFUSE };
  enum Reason { NONE, STOP, LENGTH, NO_TOKEN };

  struct Judgement {
    int32_t winner = -1;
    bool keeps_draft = false;
    int draft_rank = -1;  // 0 or 1 if the draft is the first or second choice
  };

  Rows logits;
  Int vocabulary;
  Draws draws;
  Int rows;
  Strategy strategy;
  Int window;
  int32_t *tokens, *counts, *reasons;
  Int token_slots;

  void run(Pool& pool) const {
    if (!rows) return;
    std::vector<Judgement> judgements(draws.starts[rows]);
    pool.run(judgements.size(), [&](Int draw) {
      Int row = std::upper_bound(draws.starts, draws.starts + rows, draw) - draws.starts - 1;
      if (row >= 0 && draws.modes[row] != SKIP) judgements[draw] = judge(row, draw);
    });
    std::fill_n(tokens, token_slots, -1);
    for (Int row = 0; row < rows; row++) {
      counts[row] = 0;
      reasons[row] = draws.modes[row] == SKIP ? NONE : walk(row, judgements.data());
    }
  }

  bool is_token(Int token) const { return 0 <= token && token < vocabulary; }

  Judgement judge(Int row, Int draw) const {
    Scores scores(logits[draw], vocabulary);
    penalise(scores, row, draw);
    constrain(scores, row, draw);
    auto best = scores.best(strategy == NUCLEUS && window ? 2 : 1);
    if (scores[best[0]] == -INF) return {};

    int32_t draft = draws.drafts[draw];
    Judgement judgement{best[0], draft == best[0]};
    for (size_t rank = 0; rank < best.size(); rank++)
      if (best[rank] == draft && scores[draft] > -INF) judgement.draft_rank = rank;
    float temperature = strategy == GREEDY ? 0 : draws.temperatures[row];
    if (temperature == 0) return judgement;

    GumbelSampler sampler(scores, best[0], temperature, draws.top_ks[row], draws.top_ps[row],
                    draws.min_ps[row]);
    judgement.winner = sampler.winner(Noise(draws.keys[row], draws.position(row, draw)));
    judgement.keeps_draft = strategy == NUCLEUS && is_token(draft) && sampler.keeps(scores[draft]);
    return judgement;
  }

  void penalise(const Scores& scores, Int row, Int draw) const {
    Slice<int32_t> history{draws.history + draws.history_starts[row],
                           draws.history + draws.history_starts[row + 1]};
    if (history.first == history.last) return;
    thread_local std::vector<int32_t> tallies;  // 0 if unseen, else 1 + uses after the prompt
    tallies.resize(vocabulary);
    std::vector<int32_t> seen;
    Int position = 0;
    for (auto part : {history, {draws.drafts + draws.starts[row], draws.drafts + draw}})
      for (int32_t token : part) {
        bool generated = position++ >= draws.prompt_lengths[row];
        if (!is_token(token)) continue;
        if (!tallies[token]) seen.push_back(token);
        tallies[token] = std::max(tallies[token], 1) + generated;
      }
    float repetition = draws.repetition_penalties[row];
    for (int32_t token : seen) {
      float score = scores[token], uses = tallies[token] - 1;
      score = score > 0 ? score / repetition : score * repetition;
      score -= uses * draws.frequency_penalties[row];
      scores[token] = cleaned(score - (uses > 0) * draws.presence_penalties[row]);
      tallies[token] = 0;
    }
  }

  void constrain(const Scores& scores, Int row, Int draw) const {
    for (Int i = draws.bias_starts[row]; i < draws.bias_starts[row + 1]; i++)
      if (Int token = draws.bias_tokens[i]; is_token(token))
        scores[token] = cleaned(scores[token] + draws.biases[i]);
    if (draws.mask_rows[draw] >= 0) {
      const uint32_t* mask = draws.masks + draws.mask_rows[draw] * ceil_div(vocabulary, 32);
      Words bits = (Words{} + 1) << Words(lane_numbers());
      for (Int at = 0; at < vocabulary; at += LANES)
        store(&scores[at],
              (bits & mask[at / 32] >> at % 32) != 0 ? load(&scores[at]) : splat(-INF));
    }
    if (draws.position(row, draw) < draws.min_lengths[row])
      for (int32_t token : draws.stops_of(row))
        if (is_token(token)) scores[token] = -INF;
  }

  Reason walk(Int row, const Judgement* judgements) const {
    auto stops = draws.stops_of(row);
    for (Int draw = draws.starts[row]; draw < draws.starts[row + 1]; draw++) {
      if (judgements[draw].winner < 0) return NO_TOKEN;
      bool accepted = accepts(row, draw, judgements);
      int32_t token = tokens[draw] = accepted ? draws.drafts[draw] : judgements[draw].winner;
      counts[row]++;
      if (strategy != ACCEPT_ALL && std::count(stops.first, stops.last, token)) return STOP;
      if (draws.position(row, draw) + 1 >= draws.max_lengths[row]) return LENGTH;
      if (!accepted) break;
    }
    return NONE;
  }

  bool accepts(Int row, Int draw, const Judgement* judgements) const {
    Int last = draws.starts[row + 1] - 1;
    const Judgement* own = judgements + draw;
    if (draw == last || strategy == REJECT_ALL || draws.modes[row] == REFUSE) return false;
    if (strategy != NUCLEUS) return strategy == ACCEPT_ALL || draws.drafts[draw] == own->winner;
    if (own->keeps_draft) return true;
    if (!window || own->draft_rank != 1 || draw + window >= last) return false;
    return std::all_of(own + 1, own + 1 + window, [](auto& next) { return next.draft_rank == 0; });
  }
};

OPERATION(sample, Sample);

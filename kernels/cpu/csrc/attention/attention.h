// Attention with an online softmax, for queries that share one head of keys and values.
//
// Keys come in chunks that start at multiples of CHUNK, and a position that a query cannot see
// changes none of its sums. So a query's bits do not depend on the queries beside it.
#pragma once

#include "../matmul/tile.h"

constexpr Int CHUNK = 64;

// Keys or values that are floats in plain rows.
struct Dense {
  Rows rows;

  template <int VECTORS>
  INLINE void read(Int k, Int column, Floats (&row)[VECTORS]) const {
    UNROLL for (int v = 0; v < VECTORS; v++) row[v] = load(rows[k] + column + v * LANES);
  }
};

// Values in pairs of positions, of which those outside [first, end) read as 0. They may be NaN, and
// can share a pair with a position that is seen.
template <class Values>
struct Masked {
  const Values& values;
  Int first, end;

  template <int VECTORS>
  INLINE void read(Int pair, Int column, Floats (&row)[VECTORS]) const {
    uint32_t mask = (2 * pair >= first ? 0xFFFF : 0) | (2 * pair + 1 < end ? 0xFFFF0000 : 0);
    values.read(pair, column, row);
    UNROLL for (Floats& lanes : row) lanes = Floats(Words(lanes) & mask);
  }
};

template <class Values>
constexpr bool IN_PAIRS<Masked<Values>> = true;

// The scales of one chunk of an int8 cache, by which its keys and values are multiplied.
struct ChunkScales {
  float keys[CHUNK], values[CHUNK];
};

class Attention {
 public:
  static constexpr Int MAX_QUERIES = 16 * TILE_ROWS;

  // `memory` must hold `floats_needed(size)` floats. Values may be shorter than keys.
  Attention(Int size, Int value_size, float scale, float* memory, float soft_cap = 0)
      : size_(size),
        value_size_(value_size),
        scale_(scale),
        soft_cap_(soft_cap),
        queries_{memory, round_up(size, LANES)},
        mixed_(queries_.from(MAX_QUERIES)) {}

  static Int floats_needed(Int size) { return 2 * MAX_QUERIES * round_up(size, LANES); }

  // The query sees positions [first, end). Neither bound may be less than the last query's.
  // Its `sink` is a score that has no value, and `bias[position]` joins that position's score.
  void add_query(const float* query, Int first, Int end, float* out, float sink = -INF,
                 const float* bias = nullptr) {
    for_vectors(size_, [&] VECTOR_BODY {
      store(queries_[count_] + at, load(query + at, lanes) * scale_);
      store(mixed_[count_] + at, Floats{});
      __builtin_prefetch(out + at, 1);
    });
    states_[count_++] = {Floats{}, -1e30f, sink, first, end, out, bias};
  }

  // Rounds all the queries to bfloat16, as keys and values in pairs need. The size must be even.
  void round_queries() {
    for (Int row = 0; row < count_; row++)
      for (Int at = 0; at < size_; at += LANES)
        store((BFloat16*)queries_[row] + at, load(queries_[row] + at));
  }

  // Adds the chunk that starts at position `base` to each query's softmax. Keys are an operand of
  // [size][CHUNK], and values of [CHUNK][value size]. Values are read only at positions that some
  // query sees; the rest may be anything.
  template <bool SCALES = false, class Keys, class Values>
  void absorb(Int base, const Keys& keys, const Values& values,
              const ChunkScales* scales = nullptr) {
    for (Int row = 0; row < count_; row += TILE_ROWS) {
      Int rows = std::min<Int>(TILE_ROWS, count_ - row);
      Int first = std::max<Int>(states_[row].first - base, 0);
      Int end = std::min(states_[row + rows - 1].end - base, CHUNK);
      if (first >= end) continue;
      alignas(Floats) float scores[TILE_ROWS][CHUNK];
      Rows weights{scores[0], CHUNK}, mixed = mixed_.from(row);
      Int depth = IN_PAIRS<Keys> ? size_ / 2 : size_;
      multiply_across(Matmul<Keys>{queries_.from(row), keys, 0, depth, 0, {}, weights}, rows, end);
      for (Int r = 0; r < rows; r++) {
        adjust_scores<SCALES>(scores[r], scales, base, states_[row + r]);
        raise_peak(scores[r], IN_PAIRS<Keys> ? PEAK_SLACK : 0, states_[row + r], mixed[r]);
      }
      for (Int r = 0; r < rows; r++) {
        if constexpr (IN_PAIRS<Keys>)
          weigh_in_pairs(scores[r], states_[row + r]);
        else
          weigh<SCALES>(scores[r], scales, states_[row + r]);
      }
      auto mix = [&](const auto& operand, Int from, Int to) __attribute__((always_inline)) {
        using Operand = std::decay_t<decltype(operand)>;
        multiply_across(Matmul<Operand>{weights, operand, from, to, 0, mixed, mixed}, rows,
                        value_size_);
      };
      if constexpr (!IN_PAIRS<Values>)
        mix(values, first, end);
      else if (first % 2 || end % 2)
        mix(Masked<Values>{values, first, end}, first / 2, ceil_div(end, 2));
      else
        mix(values, first / 2, end / 2);
    }
  }

  // Divides each query's weighted sum by its softmax's denominator, and writes its output.
  void finish() {
    for (Int row = 0; row < count_; row++) {
      const State& state = states_[row];
      float mass = sum_of(state.mass);
      if (state.sink > -INF) mass += exp(splat(std::min(87.f, state.sink - state.peak)))[0];
      float inverse_mass = 1 / mass;
      for_vectors(value_size_, [&] VECTOR_BODY {
        store(state.out + at, load(mixed_[row] + at) * inverse_mass, lanes);
      });
    }
  }

 private:
  // With keys in pairs, a score may pass the peak by this much, so that the peak seldom moves.
  static constexpr float PEAK_SLACK = 4;

  // One query's online softmax. Its weights are relative to the score `peak`, and sum to `mass`.
  struct State {
    Floats mass;
    float peak, sink;
    Int first, end;
    float* out;
    const float* bias;
  };

  template <bool SCALES>
  INLINE void adjust_scores(float* scores, const ChunkScales* scales, Int base,
                            const State& state) const {
    if (SCALES)
      UNROLL for (Int at = 0; at < CHUNK; at += LANES)
        store(scores + at, load(scores + at) * load(scales->keys + at));
    if (soft_cap_) cap_scores(scores);
    if (state.bias) add_bias(scores, base, state);
    if (state.first > base || state.end < base + CHUNK)
      hide(scores, state.first - base, state.end - base);
  }

  // If a score is at least `slack` above the peak, makes it the peak and rescales what came before.
  INLINE void raise_peak(const float* scores, float slack, State& state, float* mixed) const {
    Floats peaks = load(scores);
    UNROLL for (Int at = LANES; at < CHUNK; at += LANES) peaks = max(peaks, load(scores + at));
    if (any_reaches(peaks, splat(state.peak + slack))) {
      float peak = max_of(peaks);
      Floats fade = exp(splat(state.peak - peak));
      for (Int at = 0; at < value_size_; at += LANES) store(mixed + at, load(mixed + at) * fade);
      state.mass *= fade;
      state.peak = peak;
    }
  }

  // Turns scores into weights, in place.
  template <bool SCALES>
  static INLINE void weigh(float* scores, const ChunkScales* scales, State& state) {
    Floats mass = state.mass, peak = splat(state.peak);
    UNROLL for (Int at = 0; at < CHUNK; at += LANES) {
      Floats weights = exp(load(scores + at) - peak);
      mass += weights;
      // A hidden position's scale may be NaN.
      if (SCALES) weights = weights > 0.f ? weights * load(scales->values + at) : weights;
      store(scores + at, weights);
    }
    state.mass = mass;
  }

  // Likewise for weights that are rounded to bfloat16, and fill half of the row. The mass is that
  // of the rounded weights.
  static INLINE void weigh_in_pairs(float* scores, State& state) {
    constexpr int VECTORS = CHUNK / LANES;
    constexpr float LOG2_E = 1.44269504f;
    Floats weights[VECTORS], mass = state.mass, ones = round_to_pairs(splat(1), splat(1));
    UNROLL for (int v = 0; v < VECTORS; v++)
      weights[v] = (load(scores + v * LANES) - state.peak) * LOG2_E;
    rough_exp2(weights);
    UNROLL for (int v = 0; v < VECTORS; v += 2) {
      Floats pairs = round_to_pairs(weights[v], weights[v + 1]);
      mass = add_pair_products(pairs, ones, mass);
      store(scores + v / 2 * LANES, pairs);
    }
    state.mass = mass;
  }

  // score = cap * tanh(score / cap)
  void cap_scores(float* scores) const {
    for (Int at = 0; at < CHUNK; at += LANES) {
      Floats grown = exp(min(splat(60.f), load(scores + at) * (2 / soft_cap_)));
      store(scores + at, (grown - 1.f) / (grown + 1.f) * soft_cap_);
    }
  }

  static void add_bias(float* scores, Int base, const State& state) {
    Int end = std::min(state.end - base, CHUNK);
    for (Int at = std::max<Int>(state.first - base, 0); at < end; at++)
      scores[at] += state.bias[base + at];
  }

  // Masks the scores outside [first, end).
  static void hide(float* scores, int32_t first, int32_t end) {
    for (int32_t at = 0; at < CHUNK; at += LANES) {
      Ints positions = lane_numbers() + at;
      Floats visible = positions < end ? load(scores + at) : splat(-INF);
      store(scores + at, positions < first ? splat(-INF) : visible);
    }
  }

  Int size_, value_size_, count_ = 0;
  float scale_, soft_cap_;
  Rows queries_, mixed_;
  State states_[MAX_QUERIES];
};

// Up to MAX_QUERIES of one sequence's queries for one key head, counted by token and then by head.
struct QueryBatch {
  Int sequence, head, first, end;
};

inline std::vector<QueryBatch> batch_queries(const int32_t* starts, Int sequences,
                                             const Heads& heads, Int parts) {
  // Batches shrink, down to one tile, until there are `parts` of them for the threads to share.
  Int all = (starts[sequences] - starts[0]) * heads.queries;
  Int batch_size = std::min(Attention::MAX_QUERIES, round_up(ceil_div(all, parts), TILE_ROWS));
  std::vector<QueryBatch> batches;
  for (Int sequence = 0; sequence < sequences; sequence++) {
    Int queries = (starts[sequence + 1] - starts[sequence]) * heads.group();
    for (Int head = 0; head < heads.kv; head++)
      for (Int first = 0; first < queries; first += batch_size)
        batches.push_back({sequence, head, first, std::min(queries, first + batch_size)});
  }
  return batches;
}

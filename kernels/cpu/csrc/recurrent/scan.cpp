// Updates the state matrices of a recurrent layer with each prepared token, and writes the outputs.
//
// A matrix's columns never mix, so it is kept as panels of `[key size][TILE_WIDTH]`, the last
// perhaps narrower. A task takes one panel through a sequence's tokens, all in the L1 cache.
#include "../layers/norm.h"
#include "../matmul/tile.h"
#include "recurrent.h"

// One pass through a panel S. Every sum is a chain in the order of the rows.
struct Sweep {
  const float* from;
  float* to;
  const float* ahead;  // a panel to fetch meanwhile
  Int rows;
  const float *key, *query, *next_key;
  float decay;
  Floats change[TILE_VECTORS], answer[TILE_VECTORS], recalled[TILE_VECTORS];

  // UPDATE: S = S * decay + key change, and answer = query S.  RECALL: recalled = next_key S.
  template <bool UPDATE, bool RECALL>
  __attribute__((noinline)) void run() {
    const Sweep s = *this;  // in registers: the compiler cannot tell that `to` is elsewhere
    Floats answers[TILE_VECTORS] = {}, recalls[TILE_VECTORS] = {};
    for (Int row = 0; row < s.rows; row++) {
      if (s.ahead) prefetch<TILE_WIDTH * sizeof(float)>(s.ahead + row * TILE_WIDTH);
      Floats k = UPDATE ? splat(s.key[row]) : Floats{}, q = UPDATE ? splat(s.query[row]) : Floats{};
      Floats next = RECALL ? splat(s.next_key[row]) : Floats{};
      UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
        Floats x = load(s.from + row * TILE_WIDTH + v * LANES);
        if (UPDATE) {
          x = fma(x, splat(s.decay), k * s.change[v]);
          store(s.to + row * TILE_WIDTH + v * LANES, x);
          answers[v] = fma(q, x, answers[v]);
        }
        if (RECALL) recalls[v] = fma(next, x, recalls[v]);
      }
    }
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) answer[v] = answers[v], recalled[v] = recalls[v];
  }
};

struct Scan {
  Recurrence shape;
  RecurrentMetadata meta;
  const float* skips;
  double length_eps;
  Rows out;

  void run(Pool& pool) const {
    Int panels = ceil_div(shape.value_size, TILE_WIDTH), num_seqs = meta.real_seqs();
    // Heads outermost, so that each thread gets as much of a long chunk as of a short one.
    pool.run(shape.heads * num_seqs * panels, [&](Int task) {
      Int head = task / panels / num_seqs, seq = task / panels % num_seqs;
      if (meta.length(seq)) scan(seq, head, task % panels * TILE_WIDTH);
    });
  }

  void scan(Int seq, Int head, Int column) const {
    const Int rows = shape.key_size, width = std::min(TILE_WIDTH, shape.value_size - column);
    const Int first = head * shape.value_size + column, length = meta.length(seq);
    const Int group_at = head / (shape.heads / shape.groups) * rows;
    const Int key_at = shape.keys_at + group_at, query_at = shape.queries_at + group_at;
    const bool whole = width == TILE_WIDTH;  // or else it is padded in `buffer`, and copied
    float *buffer = scratch(rows * TILE_WIDTH), *source = meta.slot(meta.sources[seq]);

    Sweep sweep{source && whole ? source + first * rows : buffer, buffer, nullptr, rows};
    if (sweep.from == buffer) std::fill_n(buffer, rows * TILE_WIDTH, 0.f);
    if (source && !whole) copy({source + first * rows, width}, {buffer, TILE_WIDTH}, width);
    if (shape.delta) {
      sweep.next_key = meta.token_at(seq, 0).prepared + key_at;
      sweep.run<false, true>();
    }

    for (Int index = 0; index < length; index++) {
      auto [prepared, token, save] = meta.token_at(seq, index);
      if (index + 2 < length) {
        const float* later = meta.token_at(seq, index + 2).prepared;
        for (Int at = 0; at < rows; at += CACHE_LINE / sizeof(float))
          __builtin_prefetch(later + key_at + at), __builtin_prefetch(later + query_at + at);
        prefetch<TILE_WIDTH * sizeof(float)>(later + shape.values_at + first);
        __builtin_prefetch(later + shape.channels + head);
        __builtin_prefetch(later + shape.channels + shape.heads + head);
      }
      sweep.key = prepared + key_at, sweep.query = prepared + query_at;
      sweep.decay = prepared[shape.channels + head];
      float gain = prepared[shape.channels + shape.heads + head], key_scale = 1, query_scale = 1;
      if (shape.delta) {
        key_scale = inverse_length(sweep.key);
        query_scale = inverse_length(sweep.query) / __builtin_sqrtf(rows);
      }
      Floats values[TILE_VECTORS] = {};
      for_vectors(width, [&] VECTOR_BODY {
        values[at / LANES] = load(prepared + shape.values_at + first + at, lanes);
      });
      UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
        Floats expected = shape.delta ? sweep.recalled[v] * (sweep.decay * key_scale) : Floats{};
        sweep.change[v] = (values[v] - expected) * (gain * key_scale);
      }

      sweep.to = save && whole ? save + first * rows : buffer;
      sweep.ahead = source && index + 1 == length ? following(seq, head, column) : nullptr;
      if (shape.delta && index + 1 < length) {
        sweep.next_key = meta.token_at(seq, index + 1).prepared + key_at;
        sweep.run<true, true>();
      } else {
        sweep.run<true, false>();
      }
      sweep.from = sweep.to;

      if (save && !whole) copy({buffer, TILE_WIDTH}, {save + first * rows, width}, width);
      if (token < 0) continue;
      for_vectors(width, [&] VECTOR_BODY {
        Floats y = sweep.answer[at / LANES] * query_scale;
        if (skips) y = fma(splat(skips[head]), values[at / LANES], y);
        store(out[token] + first + at, y, lanes);
      });
    }
  }

  // Returns the panel that the next task starts from, for prefetching.
  const float* following(Int seq, Int head, Int column) const {
    column += TILE_WIDTH;
    if (column >= shape.value_size) column = 0, seq++;
    if (seq == meta.num_seqs || !meta.length(seq)) seq = 0, head++;
    const float* slot = head < shape.heads ? meta.slot(meta.sources[seq]) : nullptr;
    return slot ? slot + (head * shape.value_size + column) * shape.key_size : nullptr;
  }

  float inverse_length(const float* x) const {
    float size = shape.key_size;
    return inverse_rms(x, shape.key_size, float(length_eps) / size) / __builtin_sqrtf(size);
  }

  void copy(Rows from, Rows to, Int width) const {
    for (Int row = 0; row < shape.key_size; row++) std::copy_n(from[row], width, to[row]);
  }
};

OPERATION(scan, Scan);

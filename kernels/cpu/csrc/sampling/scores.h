// One row of scores in the thread's scratch memory, padded with -inf to whole vectors.
#pragma once

#include "../core/operation.h"

// NaN counts as -inf, and nothing exceeds MAX_SCORE of kernels/sampling.py.
INLINE Floats cleaned(Floats scores) { return min(max(scores, splat(-INF)), splat(1e30f)); }
INLINE float cleaned(float score) { return cleaned(splat(score))[0]; }

struct Scores {
  float* values;
  Int size;

  Scores(const float* logits, Int vocabulary) : values(scratch(vocabulary)), size(vocabulary) {
    for_vectors(
        size, [&, to = values] VECTOR_BODY { store(to + at, cleaned(load(logits + at, lanes))); });
    std::fill(values + size, values + round_up(size, LANES), -INF);
  }

  float& operator[](Int token) const { return values[token]; }

  // Returns the `count` best tokens, best first. Equal scores are ordered by id.
  std::vector<int32_t> best(Int count) const {
    auto beats = [&](int32_t a, int32_t b) {
      return values[a] > values[b] || (values[a] == values[b] && a < b);
    };
    std::vector<int32_t> heap(std::min(count, size));  // its front is the worst of the best
    if (heap.empty()) return heap;
    for (size_t token = 0; token < heap.size(); token++) heap[token] = token;
    std::make_heap(heap.begin(), heap.end(), beats);
    Floats bar = splat(__builtin_nextafterf(values[heap[0]], INF));
    for (Int at = 0; at < size; at += LANES) {
      if (!any_reaches(load(values + at), bar)) continue;
      for (Int token = std::max<Int>(at, heap.size()); token < at + LANES; token++) {
        if (!(values[token] > values[heap[0]])) continue;
        std::pop_heap(heap.begin(), heap.end(), beats);
        heap.back() = token;
        std::push_heap(heap.begin(), heap.end(), beats);
      }
      bar = splat(__builtin_nextafterf(values[heap[0]], INF));
    }
    std::sort_heap(heap.begin(), heap.end(), beats);
    return heap;
  }

  // Returns the sum of exp((score - peak) / temperature) over scores of at least `floor`.
  double mass(float floor, float peak, float temperature) const {
    constexpr Int RUN = 32 * LANES;  // float32 sums stay short
    double total = 0;
    for (Int run = 0; run < size; run += RUN) {
      Floats sums{};
      for (Int at = run; at < std::min(size, run + RUN); at += LANES) {
        Floats scores = load(values + at);
        sums += scores >= floor ? exp((scores - peak) / temperature) : Floats{};
      }
      total += sum_of(sums);
    }
    return total;
  }
};

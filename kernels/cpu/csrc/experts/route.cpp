// Chooses and weighs each token's experts, and adds routed experts' outputs to a shared expert's.
// An expert's score gives its weight; its merit, which includes any bias, ranks it.
#include "../layers/activations.h"

struct Route {
  Rows logits;
  Int tokens, count, chosen, softmax, normalise;
  double scale;
  Int groups, kept_groups;
  const float *bias, *scales;
  RowsOf<int32_t> experts;
  Rows weights;

  // A merit is at least LOWEST, even for NaN, until it is taken or its group is closed: then -INF.
  static constexpr float LOWEST = -1e38f;

  void run(Pool& pool) const {
    pool.run_rows(tokens, count * chosen / 2, [&](Int token) {
      Int padded = round_up(count, LANES);
      float *scores = scratch(3 * padded), *merits = scores + padded;
      score(logits[token], scores, merits);
      if (kept_groups < groups) close_groups(merits, merits + padded);
      int32_t* ids = experts[token];
      for (Int rank = 0; rank < chosen; rank++) ids[rank] = take_best(merits, count);
      std::sort(ids, ids + chosen);

      float sum = 0;
      for (Int rank = 0; rank < chosen; rank++) sum += scores[ids[rank]];
      float factor = normalise ? float(scale) / (sum + 1e-20f) : float(scale);
      for (Int rank = 0; rank < chosen; rank++)
        weights[token][rank] = scores[ids[rank]] * factor * (scales ? scales[ids[rank]] : 1.f);
    });
  }

  void score(const float* row, float* scores, float* merits) const {
    float top = softmax ? *std::max_element(row, row + count) : 0, sum = 0;
    for (Int at = 0; at < count; at += LANES) {
      Floats x = load(row + at, count - at), values = softmax ? exp(x - top) : gate(splat(1.f), x);
      Floats merit = (softmax ? x : values) + (bias ? load(bias + at, count - at) : Floats{});
      store(scores + at, values);
      store(merits + at, max(merit, splat(LOWEST)));
    }
    if (!softmax || normalise) return;
    for (Int i = 0; i < count; i++) sum += scores[i];
    for (Int i = 0; i < count; i++) scores[i] /= sum;
  }

  void close_groups(float* merits, float* of_group) const {
    Int size = count / groups;
    for (Int group = 0; group < groups; group++) {
      float first = LOWEST, second = LOWEST;
      for (Int i = group * size; i < (group + 1) * size; i++) {
        second = std::max(second, std::min(first, merits[i]));
        first = std::max(first, merits[i]);
      }
      of_group[group] = softmax ? first : first + second;
    }
    for (Int kept = 0; kept < kept_groups; kept++) take_best(of_group, groups);
    for (Int group = 0; group < groups; group++)
      if (of_group[group] != -INF) std::fill_n(merits + group * size, size, -INF);
  }

  // The first of the highest. `merits` has room up to a whole vector.
  static Int take_best(float* merits, Int count) {
    std::fill(merits + count, merits + round_up(count, LANES), -INF);
    Floats tops = splat(-INF);
    for (Int at = 0; at < count; at += LANES) tops = max(tops, load(merits + at));
    float top = max_of(tops);
    Int best = 0;
    while (!any_reaches(load(merits + best), splat(top))) best += LANES;
    while (merits[best] != top) best++;
    merits[best] = -INF;
    return best;
  }
};

OPERATION(route, Route);

struct AddRouted {
  Rows shared, gates, routed;
  Int tokens, width;

  void run(Pool& pool) const {
    pool.run_rows(tokens, width, [&](Int token) {
      Floats factor = gates.data ? gate(splat(1.f), splat(*gates[token])) : splat(1.f);
      float *to = shared[token], *more = routed[token];
      for_vectors(width, [&] VECTOR_BODY {
        store(to + at, fma(load(to + at, lanes), factor, load(more + at, lanes)), lanes);
      });
    });
  }
};

OPERATION(add_routed, AddRouted);

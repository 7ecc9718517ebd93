// Steps 4 to 6 of kernels/sampling.py for a temperature above 0, without sorting the vocabulary.
#pragma once

#include "scores.h"

class Noise {
 public:
  Noise(uint64_t key, Int position) {
    uint64_t k = key + position * 0x9E3779B97F4A7C15ull;
    k = (k ^ k >> 30) * 0xBF58476D1CE4E5B9ull;
    k = (k ^ k >> 27) * 0x94D049BB133111EBull;
    k ^= k >> 31;
    low_ = k;
    high_ = k >> 32;
  }

  float of(uint32_t token) const {
    float v = std::min((float(hash(token)) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
    return -__builtin_logf(-__builtin_log1pf(-v));
  }

  // Returns a cheap upper bound on the noise of each token from `first` on. Noise is below -log(v),
  // and a float's bits, read as an integer, never overstate its logarithm.
  Floats ceiling(int32_t first) const {
    Words halved = hash(Words(lane_numbers() + first)) >> 1;
    Floats v = (__builtin_convertvector(Ints(halved), Floats) + 0.25f) * 0x1p-31f;
    Floats bits = __builtin_convertvector(Ints(v), Floats);
    return fma(bits, splat(-0.69314718f * 0x1p-23f), splat(127 * 0.69314718f + 0.001f));
  }

  static constexpr float MAX = 23;  // no noise is higher

 private:
  template <class T>
  static INLINE T mix(T h) {
    h = (h ^ h >> 16) * 0x85EBCA6B;
    h = (h ^ h >> 13) * 0xC2B2AE35;
    return h ^ h >> 16;
  }

  template <class T>
  INLINE T hash(T token) const {
    return mix(mix(token ^ low_) + high_);
  }

  uint32_t low_, high_;
};

class GumbelSampler {
 public:
  GumbelSampler(const Scores& scores, Int best, float temperature, Int top_k, float top_p,
                float min_p)
      : scores_(scores),
        best_(best),
        peak_(scores[best]),
        temperature_(temperature),
        min_p_(min_p) {
    if (top_k > 0 && top_k < scores.size)
      floor_ = std::max(floor_, scores[scores.best(top_k).back()]);
    if (top_p < 1) nucleus_ = top_p * scores.mass(floor_, peak_, temperature);
  }

  // Whether top-k, top-p and min-p all keep a token with this score.
  bool keeps(float score) const {
    if (score == peak_) return true;
    if (score < floor_ || __builtin_expf(z(score)) < min_p_) return false;
    return nucleus_ == INF || scores_.mass(above(score), peak_, temperature_) < nucleus_;
  }

  // The filters keep all scores above some cut. So if a race's winner is kept, it wins among the
  // kept too; and if not, only higher scores need race again.
  Int winner(const Noise& noise) const {
    Int token = race(noise, floor_);
    while (token != best_ && !keeps(scores_[token])) token = race(noise, above(scores_[token]));
    return token;
  }

  // Returns the lowest score that is kept. All higher ones are kept too, so this bisects.
  float lowest_kept() const {
    if (keeps(floor_)) return floor_;
    int64_t dropped = order(floor_), kept = order(peak_);
    while (kept - dropped > 1) {
      int64_t middle = (dropped + kept) / 2;
      (keeps(from_order(middle)) ? kept : dropped) = middle;
    }
    return from_order(kept);
  }

 private:
  // Numbers the floats in ascending order.
  static int64_t order(float value) {
    int32_t bits;
    __builtin_memcpy(&bits, &value, sizeof bits);
    return bits < 0 ? -int64_t(bits & INT32_MAX) : bits;
  }
  static float from_order(int64_t number) {
    uint32_t bits = number < 0 ? uint32_t(-number) | 1u << 31 : uint32_t(number);
    float value;
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
  }

  static float above(float score) { return __builtin_nextafterf(score, INF); }
  float z(float score) const { return (score - peak_) / temperature_; }

  // Returns the Gumbel-max winner among the scores of at least `floor`. Few tokens can take the
  // lead, and only those pay for the logarithms.
  Int race(const Noise& noise, float floor) const {
    Int leader = best_;
    float lead = noise.of(best_);
    for (Int at = 0; at < scores_.size; at += LANES) {
      Floats scores = load(&scores_[at]);
      Floats zs = scores >= floor ? (scores - peak_) / temperature_ : splat(-INF);
      if (!any_reaches(zs + Noise::MAX, splat(lead))) continue;
      Floats ceilings = zs + noise.ceiling(at);
      if (!any_reaches(ceilings, splat(lead))) continue;
      for (Int lane = 0; lane < LANES; lane++) {
        if (ceilings[lane] < lead) continue;
        float noisy = zs[lane] + noise.of(at + lane);
        if (noisy > lead || (noisy == lead && at + lane < leader)) lead = noisy, leader = at + lane;
      }
    }
    return leader;
  }

  const Scores& scores_;
  Int best_;
  float peak_, temperature_, min_p_;
  float floor_ = -__FLT_MAX__;  // the lowest score that top-k keeps
  double nucleus_ = INF;        // the mass that top-p allows above a token
};

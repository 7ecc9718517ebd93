// One layer's cache is [blocks][kv heads][pages]. A page holds PAGE positions of one head: values
// as [PAGE][size], then keys as [size][PAGE], so that a vector of keys spans positions. A latent
// head has only keys. A page of bytes ends with [PAGE] scales of keys and [PAGE] of values.
//
// A *paired* cache suits the bfloat16 dot product, which sums over neighbours. Its values are
// [PAGE / 2][size][2], and its keys [size / 2][PAGE][2].
#pragma once

#include "../core/operation.h"
#include "../core/pairs.h"

constexpr Int PAGE = 16;

struct ScaledByte {
  int8_t value;
};

INLINE Floats load(const ScaledByte* from) {
#if defined(__AVX512F__)
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load_bits<__m128i>(from)));
#elif defined(__AVX2__)
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from)));
#else
  Ints wide = {from[0].value, from[1].value, from[2].value, from[3].value};
  return __builtin_convertvector(wide, Floats);
#endif
}

// Rounds to the nearest even integer. The values must lie within ±127.
INLINE void store(ScaledByte* to, Floats x) {
  typedef int8_t Narrow __attribute__((vector_size(LANES)));
  Narrow bytes = __builtin_convertvector(Ints(x + 0x1.8p23f), Narrow);
  memcpy(to, &bytes, sizeof bytes);
}

using Cached = CACHED;
constexpr bool SCALED = std::is_same_v<Cached, ScaledByte>;
constexpr bool MAY_PAIR = USES_PAIRS && std::is_same_v<Cached, BFloat16>;

struct Cache {
  Cached* data;
  Int block_stride, block_size;
  Heads heads;
  Int latent;  // if not 0, the values are this many of the keys' last dimensions

  bool is_paired() const { return MAY_PAIR && !latent && heads.size % 2 == 0; }
  Int value_size() const { return latent ? latent : heads.size; }
  Int keys_start() const { return latent ? 0 : heads.size; }  // in elements for each position

  Cached* page(Int block, Int head, Int offset) const {
    Int width = keys_start() + heads.size + (SCALED ? 2 * sizeof(float) : 0);
    return data + block * block_stride + (head * block_size + offset / PAGE * PAGE) * width;
  }

  RowsOf<Cached> values(Cached* page) const { return {page, heads.size}; }
  RowsOf<Cached> keys(Cached* page) const { return {page + PAGE * keys_start(), PAGE}; }
  float* key_scales(Cached* page) const { return (float*)keys(page)[heads.size]; }
  float* value_scales(Cached* page) const { return key_scales(page) + PAGE; }
};
